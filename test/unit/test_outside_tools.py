"""Which ptxas and which linker make the binaries."""

import pytest

import rockwise as rw
from rockwise.backend import tools

PTXAS = "Cuda compilation tools, release {0}, V{0}.105"


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    def install(name, version):
        script = (
            f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" && exit\necho "the one on the path" >&2\nexit 1\n'
        )
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path / "cache"))
    return install


def binary_for(arch):
    return rw.reduce_kernel((3, 8), 1, arch=arch).binary


@pytest.mark.parametrize(
    ("arch", "wheel", "name", "version"),
    [
        ("sm_90a", "nvidia", "ptxas", PTXAS.format("12.1")),
        ("sm_120", "nvidia", "ptxas", PTXAS.format("12.6")),
        ("sm_80", "nvidia", "ptxas", "no version"),
        ("gfx942", "ziglang", "ld.lld", "Ubuntu LLD 17.0.6 (compatible with GNU linkers)"),
    ],
)
def test_an_old_program_on_the_path_loses_to_the_wheel(on_path, arch, wheel, name, version):
    pytest.importorskip(wheel)
    on_path(name, version)
    assert binary_for(arch).startswith(b"\x7fELF")


def test_a_program_on_the_path_is_used_if_it_is_new_enough(on_path):
    on_path("ptxas", PTXAS.format("12.10"))
    with pytest.raises(rw.CompileError, match="the one on the path"):
        binary_for("sm_120")


def test_with_only_an_old_ptxas_the_cause_is_named_and_ptx_is_saved(on_path, monkeypatch, tmp_path):
    monkeypatch.setattr(tools, "_package_folders", lambda name: [])
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    on_path("ptxas", PTXAS.format("12.1"))
    kernel = rw.reduce_kernel((3, 8), 1, arch="sm_89").variants[0]
    with pytest.raises(
        rw.UnsupportedError, match=r"ptxas is of release 12\.1, but .* sm_89 needs ptxas 12\.4 or later"
    ):
        _ = kernel.binary
    kernel.save(tmp_path / "sums.rock")
    assert rw.load(tmp_path / "sums.rock").asm == kernel.asm
