"""Rockwise: a GPU kernel compiler for AMD and NVIDIA matrix cores.

Most names load on first use, so that running a saved kernel imports neither MLIR nor LLVM.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from rockwise.errors import ArgumentError, CompileError, DeviceError, Error, SimulationError, UnsupportedError
from rockwise.kernel import Kernel, load
from rockwise.matmul import matmul
from rockwise.runtime.device_array import to_device
from rockwise.scaled_matmul import scaled_matmul
from rockwise.simulation import simulate
from rockwise.targets.archs import archs

_LAZY = {
    "GemmConfig": "kernels.gemm_config",
    "compile_mlir": "compiler",
    "gemm_kernel": "kernels.gemm",
}

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceError",
    "Error",
    "Kernel",
    "SimulationError",
    "UnsupportedError",
    "archs",
    "kernel",
    "load",
    "matmul",
    "scaled_matmul",
    "simulate",
    "to_device",
]
__all__ += sorted(_LAZY)


def kernel(function: _typing.Any = None, /, **options: _typing.Any) -> _typing.Any:
    from rockwise.lang.decorator import kernel

    return kernel(function, **options)


def __getattr__(name: str) -> _typing.Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rockwise' has no attribute '{name}'")
    value = globals()[name] = getattr(_importlib.import_module(f"rockwise.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
