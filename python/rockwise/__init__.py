"""Rockwise: a GPU kernel compiler for AMD and NVIDIA matrix cores.

Most names load on first use, so that running a saved kernel imports neither MLIR nor LLVM.
"""

import importlib as _importlib
import typing as _typing

from rockwise.base.errors import ArgumentError, CompileError, DeviceError, Error, SimulationError, UnsupportedError
from rockwise.runtime.kernel import Kernel, load
from rockwise.runtime.simulation import simulate
from rockwise.runtime.transfers import to_device
from rockwise.targets.archs import archs

__version__ = "0.2.0"  # pyproject.toml and the CMake package read this line.

_NAMES_BY_MODULE = {
    "abi.configs": "GemmConfig",
    "api.attention_kernel": "attention_kernel",
    "api.autotune": "autotune",
    "api.conv_kernel": "conv_kernel",
    "api.functions": (
        "attention attention_backward varlen_attention varlen_attention_backward linear scaled_matmul "
        "arange asarray eye full "
        "embedding gather index_copy scatter scatter_add take take_along_axis "
        "bincount index_add index_put scatter_reduce "
        "cross_entropy layer_norm log_softmax rms_norm softmax "
        "abs add astype bitcast bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift "
        "bitwise_xor ceil clip cos divide equal erf exp exp2 expm1 floor floor_divide gelu greater greater_equal "
        "isinf isnan less less_equal log log1p log2 logical_and logical_not logical_or logical_xor maximum minimum "
        "multiply negative not_equal pow relu remainder round rsqrt sigmoid silu sin sqrt subtract tanh trunc where "
        "dropout normal uniform "
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d interpolate "
        "grouped_matmul conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
        "max_pool1d max_pool2d max_pool3d "
        "all any argmax argmin logsumexp max mean min prod sum var var_mean "
        "argsort cummax cummin cumprod cumsum logcumsumexp sort topk "
        "ascontiguousarray broadcast_to concat expand_dims flip pad permute_dims repeat reshape squeeze stack tile"
    ),
    "api.fuse": "fuse",
    "api.gemm_kernel": "gemm_kernel",
    "api.matmul": "matmul",
    "api.mlir": "compile_mlir",
    "api.reduce_kernel": "reduce_kernel",
    "api.tune": "tune",
    "api.weight_packing": "pack_weight",
    "runtime.packed_weight": "PackedWeight",
    "tuning.store": "use_tuning_store",
}
_LAZY = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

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
    "simulate",
    "to_device",
]
__all__ += sorted(_LAZY)


def kernel(function: _typing.Any = None, /, **options: _typing.Any) -> _typing.Any:
    """Makes a `Kernel` of a function in `rockwise.lang`. Options: threads, arch, cluster, occupancy and requires."""
    from rockwise.lang.decorator import kernel

    return kernel(function, **options)


def __getattr__(name: str) -> _typing.Any:
    if name in ("lang", "torch"):
        return _importlib.import_module(f"rockwise.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'rockwise' has no attribute '{name}'")
    if _LAZY[name].startswith("api."):
        # Python locks a module before its package, so a thread that began inside one of these could deadlock.
        for package in ("lang", "ops"):
            _importlib.import_module(f"rockwise.{package}")
    value = globals()[name] = getattr(_importlib.import_module(f"rockwise.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
