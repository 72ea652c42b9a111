"""Compilers, CMake and headers for the tests of generated C. Each helper skips the test if its tool is missing."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from rockwise.cli.main import main

ROOT = Path(__file__).parents[2]
GEMM_V1 = ROOT / "test" / "data" / "gemm_v1.rock"
HIP_INCLUDE = Path(__file__).with_name("include")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))}


def examples_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def cuda_include():
    """From a toolkit, or from the wheel that comes with ptxas."""
    headers = [*Path("/usr/local").glob("cuda/include/cuda.h")]
    headers += Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda.h")
    return headers[0].parent if headers else pytest.skip("needs cuda.h")


def run(*command, fails=False, cwd=None, **variables):
    """What the command printed, if it ended as expected."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | ENVIRONMENT | variables, capture_output=True, text=True, timeout=600
    )
    if bool(done.returncode) != fails:
        pytest.fail(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout + done.stderr


def compile_c(*arguments, language="c"):
    compiler = [tool("cc"), "-std=c99"] if language == "c" else [tool("c++"), "-std=c++11", "-x", "c++"]
    run(*compiler, *STRICT, f"-I{cuda_include()}", f"-I{HIP_INCLUDE}", *arguments)


def configure(source, build, *options, fails=False):
    tool("cc"), tool("make")
    with contextlib.redirect_stdout(printed := io.StringIO()):
        main(["cmake-dir"])
    settings = [f"-DRockwise_DIR={printed.getvalue().strip()}", f"-DPython3_EXECUTABLE={sys.executable}"]
    settings += [f"-DCMAKE_PREFIX_PATH={cuda_include().parent}", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}"]
    return run(tool("cmake"), "-G", "Unix Makefiles", "-S", source, "-B", build, *settings, *options, fails=fails)


def build(folder, fails=False):
    return run("cmake", "--build", folder, "--parallel", str(os.cpu_count()), fails=fails, PYTHONPATH="")
