"""A wheel, and an install from a git URL, each do the main jobs away from the checkout."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rockwise as rw
from support.sweeps import sampled

ROOT = Path(__file__).resolve().parents[1]
JOBS = "rockwise run gemm -m 48 -n 40 -k 32 -t f16 --arch gfx942; rock-opt --arch gfx942 --lower-to=asm"
KERNEL = """
gpu.module @kernels { gpu.func @wait() kernel
    attributes {known_block_size = array<i32: 128, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
  "rock.lds_barrier"() : () -> ()
  gpu.return
} }
"""
FUSED = """
import numpy as np, rockwise as rw
x = np.random.default_rng(0).integers(-9, 9, (3, 8)).astype(np.float32)
assert np.array_equal(rw.fuse(lambda x: (x * x).sum(1))(x), (x * x).sum(1))
print(rw.__file__)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *arguments):
    """The dependencies are those of the environment that runs the tests."""
    isolation = ["--no-build-isolation"] if importlib.util.find_spec("hatchling") else []
    run(sys.executable, "-m", "pip", verb, "--no-deps", "--disable-pip-version-check", *isolation, *arguments)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("rockwise-*-py3-none-any.whl")
    return path


def git_url(folder):
    """Of a new repository with the files as they are now, but for those that git ignores."""
    if shutil.which("git") is None:
        pytest.skip("needs git")
    run("git", "init", folder)
    git = "git", f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}", "-c", "user.name=Test", "-c", "user.email="
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=All", cwd=ROOT)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", sampled([wheel, git_url], wheel))
def test_an_install_does_the_main_jobs(source, tmp_path):
    pytest.importorskip("pip")
    pip("install", "--no-compile", "--target", site := tmp_path / "site", source(tmp_path / "source"))
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    assert {"rockwise", "rock-opt"} <= set(os.listdir(site / "bin"))
    assert (site / f"rockwise-{rw.__version__}.dist-info").is_dir()
    output = run("sh", "-ec", JOBS, input=KERNEL, cwd=tmp_path, env=environment)
    assert "PASS" in output and "s_barrier" in output
    assert run(sys.executable, "-c", FUSED, cwd=tmp_path, env=environment).startswith(str(site))
