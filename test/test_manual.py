"""The tests run every example of the manual, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.api.explanation import Explanation
from rockwise.api.fuse import Fused
from rockwise.api.problem_files import read_problems
from rockwise.graph.scalars import Scalar
from rockwise.runtime.device_array import DeviceArray
from rockwise.tuning import store
from support.processes import environment

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Every other block of Python, shell or MLIR runs here, so a new page or block needs no entry.
RUN_ELSEWHERE = {
    ("first-kernel.md", "python"): "sim/test_examples.py",
    ("language.md", "python"): "sim/test_examples.py",
    ("fusion.md", "python"): "sim/fusion/test_fusion_manual.py",
    ("indexing.md", "python"): "sim/indexing/test_indexing_lang.py",
    ("transform-maps.md", "python"): "unit/layout/test_layout_command.py",
    ("transform-maps.md", "sh"): "unit/layout/test_layout_command.py",
}
WITH_TESTS_OF_THEIR_OWN = {"c.md", "commands.md", "kernel-files.md", "pytorch.md"}
DATA = {"csv", "json", "text"}
COMMANDS = {"rockwise": "rockwise", "rock-opt": "rockwise.cli.rock_opt"}
NEEDS_A_GPU = re.compile(r"""["']cuda["':]|\.cuda\(|to_device\(|rockwise (tune|bench)""")
NEEDS_PYTORCH = re.compile(r"\btorch\b|rockwise (tune|bench)")
# test_install.py installs, and the tests cannot run themselves.
INSTALLING_OR_TESTING = re.compile(r"(pip install|python -m pytest)\b[^&#\n]*(&& *)?")
SOURCE = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "python").rglob("*.py"))


def blocks_of(page):
    """The language and the text of each."""
    return re.findall(r"^ *```(.*)\n((?s:.*?))^ *```$", page.read_text(encoding="utf-8"), re.MULTILINE)


def examples(language):
    """A page's blocks make one script. One that needs a GPU or PyTorch starts a second, which follows on from it."""
    for page in PAGES:
        if page.name not in WITH_TESTS_OF_THEIR_OWN and (page.name, language) not in RUN_ELSEWHERE:
            texts = [text for kind, text in blocks_of(page) if kind == language and text not in SOURCE]  # No excerpts.
            plain = [text for text in texts if not NEEDS_A_GPU.search(text) and not NEEDS_PYTORCH.search(text)]
            if plain:
                yield pytest.param(page, "\n".join(plain), id=page.name)
            if plain != texts:
                marks = [pytest.mark.gpu] if NEEDS_A_GPU.search(script := "\n".join(texts)) else []
                yield pytest.param(page, script, id=f"{page.name}, all", marks=marks)


@pytest.fixture
def folder(tmp_path, monkeypatch, request):
    """Where a reader would work, with the file that the pages take for granted."""
    if NEEDS_PYTORCH.search(request.getfixturevalue("script")):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path / "cache"))  # The tuning store is there too.
    (tmp_path / "shapes.csv").write_text("m,n,k,dtype,b_layout\n384,768,3072,f16,nk\n")
    return tmp_path


@pytest.mark.parametrize(("page", "script"), list(examples("python")))
def test_python_runs(page, script, folder):
    (folder / "page.py").write_text(script, encoding="utf-8")
    mlir = [text for kind, text in blocks_of(page) if kind == "mlir"]
    runpy.run_path("page.py", {"text": mlir[0]} if mlir else {})


@pytest.mark.parametrize(("page", "script"), list(examples("sh")))
def test_commands_run(page, script, folder):
    python = shlex.quote(sys.executable)
    functions = "".join(f'{name}() {{ {python} -m {module} "$@"; }}\n' for name, module in COMMANDS.items())
    command = ["bash", "-e", "-o", "pipefail", "-c", functions + INSTALLING_OR_TESTING.sub("", script)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr


@pytest.mark.parametrize(("page", "script"), list(examples("mlir")))
def test_mlir_compiles(page, script):
    assert "gpu.func" in rw.compile_mlir(script, arch="sm_80").ir("target")


def test_the_files_on_the_tuning_page_are_read(tmp_path):
    for kind, text in blocks_of(ROOT / "docs" / "tuning.md"):
        (tmp_path / kind).write_text(text)
    first, second, conv, attention = (problem.key for problem in read_problems(tmp_path / "text"))
    assert (first.k, second.k, conv.layout, attention.queries) == (3072, 64, "nhwc", 384)
    gemm, other = store.read(tmp_path / "json")
    assert (gemm.config.stages, other.problem.family) == (6, "reduction")


def test_no_block_escapes():
    kinds = {(page.name, kind) for page in PAGES for kind, _ in blocks_of(page) if kind not in DATA}
    assert not {x for x in kinds if x[0] not in WITH_TESTS_OF_THEIR_OWN and x[1] not in ("python", "sh", "mlir")}
    for (name, kind), test in RUN_ELSEWHERE.items():
        assert (name, kind) in kinds and name in (ROOT / "test" / test).read_text(encoding="utf-8")


def test_links_lead_to_files():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert not [(page.name, target) for page, target in links if not (page.parent / target).exists()]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme]


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    given = [rw, rl, rw.Kernel, rl.View, rl.Tile, rl.Accumulator, rl.Input, Fused, Explanation, Scalar, DeviceArray]
    assert not {name for each in given for name in dir(each) if not name.startswith("_")} - words
