"""`scaled_matmul`: the product of block-scaled fp4 and fp8 matrices."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.interning import Interned
from rockwise.runtime.arrays import read_array, read_arrays
from rockwise.runtime.binding import check_same_place
from rockwise.runtime.device import open_device
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.kernel import Kernel, plan_call
from rockwise.runtime.memory import HOST, Layout, layout_of
from rockwise.runtime.plan import Plan
from rockwise.runtime.simulation import current_settings
from rockwise.targets.archs import Arch
from rockwise.targets.matrix import SCALE_BLOCK

if TYPE_CHECKING:
    from rockwise.kernels.gemm.scaled import ScaledOperand

_LABELS = ("a", "a_scale", "b", "b_scale", "the result")
_DATA_TYPES = (dtypes.e2m1, dtypes.e4m3, dtypes.e5m2, dtypes.e4m3fnuz, dtypes.e5m2fnuz)
_SMALL = 64  # Up to this many rows and columns, a wave takes a tile on its own.


@known_to_pytorch
def scaled_matmul(a: Any, a_scale: Any, b: Any, b_scale: Any) -> Any:
    """The f32 product of an m x k and a k x n matrix of e2m1 or fp8, with an e8m0 scale for each 32 elements of k.

    `a_scale` is m x k/32 and `b_scale` is k/32 x n. e2m1 comes one to a byte from ml_dtypes, or as PyTorch's
    `float4_e2m1fn_x2`, which is packed along k and so has k/2 in its shape. The two dtypes may differ.
    """
    are_packed = _is_packed(a), _is_packed(b)
    a, b = (x.view(sys.modules["torch"].uint8) if packed else x for x, packed in zip((a, b), are_packed, strict=True))
    library, leader, stream, addresses, layouts = read_arrays((a, a_scale, b, b_scale), _LABELS)
    result = library.empty(leader, _result_shape(layouts, are_packed), dtypes.f32)
    address, layout = read_array(result, stream)
    simulated = current_settings().arch if layout.device == HOST else None
    _plan((*layouts, layout), are_packed, simulated).run((*addresses, address), stream, library)
    library.launched(())
    return library.finish(leader, result)


def _is_packed(array: Any) -> bool:
    return str(getattr(array, "dtype", None)) == "torch.float4_e2m1fn_x2"


@functools.lru_cache(maxsize=1024)
def _result_shape(layouts: tuple[Layout, ...], are_packed: tuple[bool, bool]) -> tuple[int, int]:
    check_same_place(_LABELS, layouts)
    a, a_scale, b, b_scale = layouts
    for label, layout in zip(_LABELS, layouts, strict=False):
        if len(layout.shape) != 2:
            raise ArgumentError(f"{label} has shape {layout.shape}, but scaled_matmul takes matrices")
    for label, layout, is_packed in zip("ab", (a, b), are_packed, strict=True):
        if not is_packed and layout.dtype not in _DATA_TYPES:
            known = " ".join(dtype.name for dtype in _DATA_TYPES)
            raise ArgumentError(f"{label} has dtype {layout.dtype}, but scaled_matmul takes {known}")
    m, n, k, b_rows = a.shape[0], b.shape[1], a.shape[1] << are_packed[0], b.shape[0] << are_packed[1]
    if k != b_rows:
        shapes = f"cannot multiply a of shape {a.shape} by b of shape {b.shape}"
        raise ArgumentError(f"{shapes}: a has k = {k}, but b has k = {b_rows}")
    if k % SCALE_BLOCK:
        raise ArgumentError(f"k = {k} is no multiple of {SCALE_BLOCK}, the number of elements that share a scale")
    blocks = k // SCALE_BLOCK
    for label, layout, shape in (("a_scale", a_scale, (m, blocks)), ("b_scale", b_scale, (blocks, n))):
        if layout.dtype is not dtypes.e8m0:
            raise ArgumentError(f"{label} has dtype {layout.dtype}, but scales are e8m0 (float8_e8m0fnu)")
        if layout.shape != shape:
            raise ArgumentError(f"{label} has shape {layout.shape}, but m, n, k = {m}, {n}, {k} needs {shape}")
    return m, n


@functools.lru_cache(maxsize=1024)
def _plan(layouts: tuple[Layout, ...], are_packed: tuple[bool, bool], simulated: Arch | None) -> Plan:
    from rockwise.kernels.gemm.scaled import ScaledOperand

    a, a_scale, b, b_scale, c = layouts
    b, b_scale = (x.view(x.shape[::-1], x.strides[::-1]) for x in (b, b_scale))
    operands, data = [], []
    for layout, is_packed in zip((a, b), are_packed, strict=True):
        is_k_contiguous = layout.strides[1] == 1 or layout.strides[0] != 1
        operands.append(ScaledOperand(dtypes.e2m1 if is_packed else layout.dtype, is_packed, is_k_contiguous))
        dtype = dtypes.u8 if operands[-1].needs_packing else operands[-1].dtype
        data.append(layout_of(layout.shape, layout.strides, dtype, layout.device, layout.writable))
    kernel = _kernel(simulated or open_device(c.device).arch, *operands, max(c.shape) <= _SMALL)
    return plan_call(kernel, (data[0], a_scale, data[1], b_scale, c), _LABELS)


@Interned
def _kernel(arch: Arch, a: ScaledOperand, b: ScaledOperand, is_small: bool) -> Kernel:
    from rockwise.kernels.gemm.scaled import scaled_gemm_kernel

    return scaled_gemm_kernel(arch, a, b, is_small=is_small)
