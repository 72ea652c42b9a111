"""Files of problems, and the candidates for a problem."""

import itertools

import pytest

import rockwise as rw
from rockwise.api.problem_files import read_problems
from rockwise.cli.main import main
from rockwise.kernels.gemm.calls import default_config
from rockwise.kernels.gemm.candidates import candidates_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.targets.archs import find_arch
from support.archs import MAIN_ARCHS

LINE = "-t f16 -g 1 -m 384 -n 768 -k 3072 -transA=false -transB=true"
KEY = GemmKey(1, 384, 768, 3072, "f16", "f16", "mk", "nk", None)


def keys_in(tmp_path, content):
    (tmp_path / "problems").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [problem.key for problem in read_problems(tmp_path / "problems")]


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"# BERT\r{LINE}\r",
        f"# BERT\r\n\r\n{LINE}  # again:\r\n{LINE}\r\n".encode("utf-16"),
        "./bin/rocmlir-gen --operation gemm --arch gfx942:xnack- -t=f16 -m=384 \\\n -n 768 --k 3072 -transB -pv",
        "-T HALF -out_datatype f16 -transA false -transB TRUE -M 384 -N 768 -K 3072",
        LINE.replace(" -", "\u00a0-"),
        "-t f16 -m 768 -n 384 -k 3072 -transB -transC",  # The transposed product, with a row-major result.
        "m,n,k,dtype,b_layout\n384,768,3072,f16,nk\n",
        "\ufeffMy shapes;;;;\r\n;;;;\r\nM;N;K;DType;B_Layout\r\n\r\n384;768;3072;FP16;NK\r\n",
    ],
)
def test_spellings_of_one_problem(tmp_path, content):
    assert keys_in(tmp_path, content) == [KEY]


def test_other_flags(tmp_path):
    assert keys_in(tmp_path, "-t i8 -g 3 -m 8 -n 16 -k 32 -transA\n-t tf32 -c_dtype bf16 -m 8 -n 1 -k 32") == [
        GemmKey(3, 8, 16, 32, "i8", "i32", "km", "kn", None),
        GemmKey(1, 1, 8, 32, "f32", "bf16", "mk", "nk", "tf32"),  # One column is one row of the transposed product.
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-t f16 -m 8 -n 8", "the line lacks -k"),
        (f"{LINE} -m 8", "-m is given as both 384 and 8"),
        (f"{LINE} -trans_B", "unknown flag '-trans_B'"),
        (f"{LINE} --operation conv", "-operation is 'conv', which is none of gemm"),
        (LINE.replace("f16", "fp8"), "-t is 'fp8', which means another type on each arch"),
        (LINE.replace("384", "-384"), "-m is '-384', which is not a whole number above 0"),
        (LINE.replace("true", "maybe"), "-transb is 'maybe', which is none of true false"),
        (LINE.replace(" -", " \u2013"), r"the line holds '\u2013' \(EN DASH\)"),
        (LINE.replace("f16", "\u201cf16\u201d"), "the line holds .*LEFT DOUBLE QUOTATION MARK"),
        ("My shapes", "'My' is no flag"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(rw.ArgumentError, match=f"problems:2: {message}"):
        keys_in(tmp_path, f"{LINE}\n{line}\n")


def test_listing_needs_no_gpu(capsys):
    assert main(["tune", "gemm", "--list", "--only", "tf32-*"]) == 0
    assert capsys.readouterr().out == "tf32-4k: 4096x4096x4096 f32 (tf32) to f32 mk,nk\n"


@pytest.mark.parametrize("arch", MAIN_ARCHS)
def test_candidates_start_with_the_default_and_all_fit(arch):
    for dtype, sizes in [("f16", (4096, 4096, 4096)), ("f32", (300, 200, 100)), ("i8", (16, 256, 65536))]:
        key = GemmKey(1, *sizes, dtype, "f32", "mk", "nk", None)
        configs = list(itertools.islice(candidates_for(key, find_arch(arch), 132), 32))
        assert configs[0] == default_config(key, find_arch(arch), 132) and len(set(configs)) == 32
        assert len({(x.block_m, x.block_n, x.split_k) for x in configs}) > 2
        for config in configs:
            assert rw.gemm_kernel(dtype=dtype, arch=arch, b_layout="nk", config=config).config == config
        if (arch, dtype) == ("sm_90a", "f16"):
            assert len({config.group for config in configs}) > 2
