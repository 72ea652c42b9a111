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
CONV = (
    "--operation conv_bwd_data -t f16 -fil_layout gkyxc -in_layout nhwgc -out_layout nhwgk -groupsize 2 -batchsize 4 "
    "-in_channels 16 -in_h 9 -in_w 10 -out_channels 32 -fil_h 3 -fil_w 1 -conv_stride_w 2 -dilation_h 3 -padding_h 1"
)
SHORT = (
    "convfp16 -F 2 -f GN01C -I N01GC -O N01GC -n 4 -c 16 -H 9 -W 10 -k 32 -y 3 -x 1 -p 1 -q 0 -u 1 -v 2 -l 3 -j 1 "
    "-m conv -g 2 -t 1"
)
ATTENTION = "-t bf16 -g 3 -num_heads_q 8 -num_heads_kv 2 -seq_len_q 70 -seq_len_k 90 -head_dim_qk 64 -head_dim_v 64"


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


@pytest.mark.parametrize(
    "content",
    [
        CONV,
        SHORT,
        "rocmlir-gen " + CONV.replace("yx", "01").replace("-padding_h 1", "-padding_h_l=1 -padding_h_r=1 -pv"),
        "dtype,n,c,h,w,k,r,s,stride,pad,dilation,groups,direction\nf16,4,16,9,10,32,3,1,1x2,1x0,3x1,2,data\n",
    ],
)
def test_spellings_of_one_convolution(tmp_path, content):
    (key,) = keys_in(tmp_path, content)
    assert str(key) == "4x16x9x10 by 32x8x3x1 stride 1x2 padding 1x0 dilation 3x1 groups 2 f16 nhwc data"


def test_a_file_may_mix_operations(tmp_path):
    volume = "-t i8 -batchsize 1 -in_channels 4 -out_channels 8 -in_h 5 -in_w 6 -in_d 7 -fil_h 1 -fil_w 2 -fil_d 3"
    lines = [f"{volume} -padding_d_r 1", f"{ATTENTION} -transK -causal", f"{ATTENTION} -transV --with-attn-bias", LINE]
    assert list(map(str, keys_in(tmp_path, "\n".join(lines)))) == [
        "1x4x5x6x7 by 8x4x1x2x3 padding 0x0x0:1 i8 nchw forward",
        "3x8/2x70x90x64 bf16 causal forward",
        "3x8/2x70x90x64 bf16 bias k.T v.T forward",
        str(KEY),
    ]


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
        (f"{LINE} --operation fft", "--operation is 'fft', which is none of gemm conv"),
        (f"{LINE} --operation conv", "unknown flag '-m'; the flags of conv are"),
        (CONV.replace("-fil_w 1", ""), "the line lacks -fil_w"),
        (f"{CONV} -in_d 4", "the line lacks -fil_d"),
        (CONV.replace("gkyxc", "gkcyx"), "-in_layout has the channels last and -fil_layout does not"),
        (CONV.replace("nhwgc", "gnhwc"), "-in_layout is 'gnhwc', but"),
        (CONV.replace("nhwgc", "nwhgc"), "-in_layout is 'nwhgc', but"),
        (f"{CONV} -padding_h_l 2", "-padding_h is 1, but -padding_h_l and -padding_h_r are 2 and 0"),
        (f"{CONV} -out_datatype f32", "a convolution of f16 gives f16, not f32"),
        (SHORT.replace("-F 2", ""), "the line lacks -F"),
        (SHORT.replace("-m conv", "-m trans"), "unknown flag '-m trans'"),
        (SHORT.replace("fp16", "fp8"), "the line starts with 'convfp8'"),
        (f"{ATTENTION} --with-attn-scale", "--with-attn-scale is 'true', which rw.attention has no option for"),
        (ATTENTION.replace("kv 2", "kv 3"), "-num_heads_q = 8 is no multiple of -num_heads_kv = 3"),
        (LINE.replace("f16", "fp8"), "-t is 'fp8', which means another type on each arch"),
        (LINE.replace("384", "-384"), "-m is '-384', which is not a whole number above 0"),
        (LINE.replace("true", "maybe"), "-transB is 'maybe', which is none of true false"),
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
    assert main(["tune", "conv", "--list", "--only", "resnet-stem"]) == 0
    assert capsys.readouterr().out == "resnet-stem: 128x3x224x224 by 64x3x7x7 stride 2 padding 3 bf16 nhwc forward\n"
    assert main(["tune", "attention", "--list", "--only", "decode"]) == 0
    assert capsys.readouterr().out == "llama8b-decode: 32x32/8x1x4097x128 bf16 forward\n"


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
