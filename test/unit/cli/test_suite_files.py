from dataclasses import replace

import pytest

from rockwise.base.errors import ArgumentError
from rockwise.benchmark.gemm import GEMM_SUITE, GemmProblem
from rockwise.tuning.suite_files import read_suite, select

PLAIN = """name,batch,m,n,k,dtype,a_layout,b_layout,class
größe,1,4096,512,64,bf16,mk,nk,compute
heads,96,1,1024,65536,tf32,km,kn,skinny
"""
PROBLEMS = [
    GemmProblem("größe", "compute", 1, 4096, 512, 64, "bf16", "mk", "nk"),
    GemmProblem("heads", "skinny", 96, 1, 1024, 65536, "tf32", "km", "kn"),
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "suite.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_suite(tmp_path / "suite.csv", [GEMM_SUITE])[1]

    return read


SAME_SUITE = {
    "plain": PLAIN,
    "byte order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": PLAIN.encode("cp1252"),
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";").replace("4096", "4.096").replace("512", "512,00"),
    "title and blank rows": "Shapes, by k; for the m series\n\n" + PLAIN.replace("\n", "\n,,,,,,,,\n\n"),
    "letter case": PLAIN.replace("m,n,k,dtype,a_layout", "M,N,K,DType,A Layout").replace("bf16,mk", "BFloat16,MK"),
    "spaces and quotes": PLAIN.replace(",", " , ").replace("65536 ", '"65,536"').replace("1024", "1\u00a0024"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "notes": PLAIN.replace("\n", ",notes\n") + "# left out,1,1,1,1,f16,mk,kn,compute,\n",
}


@pytest.mark.parametrize("form", SAME_SUITE)
def test_every_way_of_saving_reads_the_same(read, form):
    assert read(SAME_SUITE[form]) == PROBLEMS


def test_only_the_sizes_and_the_dtype_are_needed(read):
    assert read("k,n,m,dtype\n1,2,3,half") == [GemmProblem("row-1", "", 1, 3, 2, 1, "f16", "mk", "kn")]


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "is empty"),
        (b"PK\x03\x04sheet", "is a workbook; save it as CSV"),
        (PLAIN.encode("utf-16-le"), "is not UTF-8 text"),
        (PLAIN.partition("\n")[2], "no header line that names the columns m, n, k, dtype"),
        (PLAIN.partition("\n")[0], ":1: no row follows the header"),
        (PLAIN.replace("dtype", "type"), ":1: the header lacks the column 'dtype'"),
        (PLAIN.replace("b_layout", "b_layot"), ":1: the header has the unknown column 'b_layot' and lacks b_layout"),
        (PLAIN.replace("batch", "m"), "the column 'm' twice"),
        (PLAIN.replace("4096", "4,096"), ":2: the row has 10 cells, but the header has 9"),
        (PLAIN.replace(",skinny", ""), ":3: the row has 8 cells"),
        (PLAIN.replace("4096", "4.000"), ":2: m is '4.000', which may mean 4 or 4000"),
        (PLAIN.replace("4096", "4.10E+03"), "m is '4.10E.03', which is not a whole number"),
        (PLAIN.replace("512", "0"), "n is '0', which is not a whole number above 0"),
        (PLAIN.replace("96,1,", ",1,"), ":3: batch is empty"),
        (PLAIN.replace("tf32", "int4"), "dtype is 'int4', which is none of f64"),
        (PLAIN.replace("km", "nk"), "a_layout is 'nk', which is none of mk km"),
        (PLAIN.replace("heads", "größe"), ":3: an earlier row is also named"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ArgumentError, match=f"suite.csv.*{message}"):
        read(content)


def test_the_built_in_suite():
    _, problems = read_suite("gemm", [GEMM_SUITE])
    square = GemmProblem("square-4k", "compute", 1, 4096, 4096, 4096, "bf16", "mk", "nk")
    transposed = replace(square, name="square-4k-wgrad", a_layout="km", b_layout="kn")
    assert select(problems, ["*-WGRAD", "square-4k"]) == [square, transposed]
    assert [problem.name for problem in select(problems, ["ragged"])] == [
        f"ragged-{x}" for x in ("aligned", "vocab", "odd")
    ]
