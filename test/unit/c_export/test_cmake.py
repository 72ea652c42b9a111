"""`rockwise_add_kernel`, in projects that link a stand-in for the driver."""

import re
import shlex
import shutil

import pytest

import rockwise as rw
from rockwise.cli.main import main
from support import c_tools, stand_in_drivers
from support.c_tools import ROOT, build, examples_in, run
from support.described import described_kernel
from support.recording_drivers import RecordingCuda, RecordingHip

HEAD = "cmake_minimum_required(VERSION 3.20)\nproject(user LANGUAGES {})\n"
FOR_THE_EXAMPLE = [
    "cuCtxSetCurrent",
    "cuDevicePrimaryCtxRelease_v2",
    "cuStreamCreate",
    "cuMemAlloc_v2",
    "cuMemcpyHtoD_v2",
    "cuMemcpyDtoH_v2",
]
USER = """
#include <cstdio>
#include "nvidia.h"
#include "amd.h"

int main() {
    nvidia_arguments first = {};
    amd_arguments second = {};
    first.n = -1, second.n = 1;
    std::printf("%d %s", nvidia_launch(&first, nullptr), amd_error_string(amd_launch(&second, nullptr)));
}
"""


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    c_tools.tool("cmake"), c_tools.tool("cc")
    folder = tmp_path_factory.mktemp("drivers")
    cuda = type("Cuda", (), {**vars(RecordingCuda), **dict.fromkeys(FOR_THE_EXAMPLE), "library": "libcuda.so.1"})
    for kind in (cuda, RecordingHip):
        stand_in_drivers.build(kind, folder)
    return folder


@pytest.fixture
def configure(drivers, tmp_path):
    options = f"-DCMAKE_LIBRARY_PATH={drivers}", f"-DCMAKE_INCLUDE_PATH={c_tools.HIP_INCLUDE}"
    return lambda source, *more, **how: c_tools.configure(source, tmp_path / "the build", *options, *more, **how)


def test_the_example_builds(configure, tmp_path):
    configure(ROOT / "examples" / "c")
    build(tmp_path / "the build")
    symbols = run(c_tools.tool("nm"), tmp_path / "the build" / "classifier")
    assert {"T logits_launch", "T softmax_launch", "U cuTensorMapEncodeTiled"} <= set(re.findall(r"\b\w \w+", symbols))


def test_the_examples_of_the_manual(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, name in ("c", "project.c"), ("cmake", "CMakeLists.txt"):
        (tmp_path / name).write_text(*examples_in("c.md", language))
    configure(tmp_path)
    build(tmp_path / "the build")
    assert main(shlex.split(*examples_in("c.md", "sh"), comments=True)[1:]) == 0
    (built,) = (tmp_path / "the build").rglob("logits.c")
    assert built.read_text() == (tmp_path / "logits.c").read_text()


@pytest.mark.long
def test_a_cpp_project_with_a_checkout_and_kernel_files(configure, tmp_path):
    c_tools.tool("c++")
    described_kernel().save(tmp_path / "nvidia kernel.rock")
    described_kernel(arch="gfx942").save(tmp_path / "amd.rock")
    (tmp_path / "user.cpp").write_text(USER)
    (tmp_path / "CMakeLists.txt").write_text(f"""{HEAD.format("CXX")}
        add_subdirectory("{ROOT}" rockwise)
        rockwise_add_kernel(nvidia ARCH sm90 FILE "nvidia kernel.rock")
        rockwise_add_kernel(amd FILE amd.rock ARCH gfx942)
        add_executable(user user.cpp)
        target_link_libraries(user PRIVATE nvidia amd)
        add_custom_target(check-rock)  # Rockwise's own targets stay out of a user's project.
    """)
    configure(tmp_path)
    build(tmp_path / "the build")
    assert run(tmp_path / "the build" / "user").startswith("-1 a pointer is null")
    described_kernel(arch="gfx950").save(tmp_path / "amd.rock")
    assert "holds a kernel for gfx950, not for gfx942" in build(tmp_path / "the build", fails=True)


@pytest.mark.parametrize("language, suffix, compiler", [("C", "c", "cc"), ("C CUDA", "cu", "nvcc")])
@pytest.mark.long
def test_a_kernel_hides_no_header_of_the_system(configure, tmp_path, language, suffix, compiler):
    c_tools.tool(compiler)
    described_kernel().save(tmp_path / "double.rock")
    includes = '#include <stdio.h>\n#include "features.h"\n'
    (tmp_path / f"user.{suffix}").write_text(f'{includes}int load(void) {{ return puts("") + features_load(); }}\n')
    (tmp_path / "CMakeLists.txt").write_text(f"""{HEAD.format(language)}
        find_package(Rockwise REQUIRED)
        rockwise_add_kernel(features ARCH sm_90a FILE double.rock)
        add_library(user STATIC user.{suffix})
        target_link_libraries(user PRIVATE features)
    """)
    configure(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=80")
    build(tmp_path / "the build")
    assert "U features_load" in run(c_tools.tool("nm"), tmp_path / "the build" / "libuser.a")


def test_a_build_outlasts_a_source_file_of_rockwise(configure, tmp_path):
    package = shutil.copytree(ROOT / "python" / "rockwise", tmp_path / "copy" / "rockwise")
    (package / "removed.py").touch()
    described_kernel().save(tmp_path / "double.rock")
    (tmp_path / "CMakeLists.txt").write_text(f"""{HEAD.format("C")}
        include("{package}/cmake/RockwiseConfig.cmake")
        rockwise_add_kernel(twice ARCH sm_90a FILE double.rock)
    """)
    configure(tmp_path)
    (package / "removed.py").unlink()
    assert "Compiling the kernel twice" in build(tmp_path / "the build")


@pytest.mark.parametrize(
    "call, message",
    [
        ("a-b ARCH sm_80 KERNEL gemm", "'a-b' is no name for C"),
        ("a KERNEL gemm", "takes ARCH, and then either KERNEL or FILE"),
        ("a ARCH sm_80 FILE a.rock KERNEL gemm", "takes ARCH, and then either KERNEL or FILE"),
        ("a ARCH sm_80 KERNEL gemm", "needs a project with the language C or CXX"),
    ],
)
def test_a_wrong_call_is_named(tmp_path, call, message):
    package = ROOT / "python" / "rockwise" / "cmake" / "RockwiseConfig.cmake"
    (tmp_path / "call.cmake").write_text(f'include("{package}")\nrockwise_add_kernel({call})')
    assert message in " ".join(run(c_tools.tool("cmake"), "-P", tmp_path / "call.cmake", fails=True).split())


def test_the_package_has_the_version_of_the_project(tmp_path):
    script = f'include("{ROOT}/python/rockwise/cmake/RockwiseConfigVersion.cmake")\nmessage("<${{PACKAGE_VERSION}}>")'
    (tmp_path / "version.cmake").write_text(script)
    assert f"<{rw.__version__}>" in run(c_tools.tool("cmake"), "-P", tmp_path / "version.cmake")
