"""The examples of docs/commands.md run."""

import io
import shlex
from pathlib import Path

import pytest

import rockwise as rw
from rockwise.cli import bench_command, rock_opt
from rockwise.cli.main import main
from support.c_tools import examples_in

PROGRAMS = {"rockwise": main, "rock-opt": rock_opt.run}


@pytest.mark.parametrize("example", examples_in("commands.md", "sh"), ids=lambda text: " ".join(text.split()[:2]))
def test_example(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path))  # One example clears it.
    monkeypatch.setattr(bench_command, "run", lambda options: print(options) or 0)  # It takes minutes on a GPU.
    if "in.mlir" in example:
        Path("in.mlir").write_text(rw.gemm_kernel(arch="gfx942").ir())
    for line in example.splitlines():
        for command in line.split(" | "):
            program, *arguments = shlex.split(command, comments=True)
            status, (output, errors) = PROGRAMS[program](arguments), capsys.readouterr()
            assert (status, errors) == (0, "")
            assert list(Path().glob(arguments[-1] + "*")) if "-o" in arguments else output
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(output.encode())))
