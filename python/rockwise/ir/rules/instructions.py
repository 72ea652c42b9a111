"""Rules for synchronisation and for single instructions. LLVM aborts on what an arch lacks, so that is checked."""

from __future__ import annotations

from rockwise.ir.dialect import RockOp
from rockwise.ir.rules.checks import (
    kernel_of,
    require,
    require_atomic_method,
    require_feature,
    require_flat_buffer,
    require_instruction,
    require_pair,
    require_same_element,
    require_scalar_or_vector,
    rule,
)
from rockwise.ir.rules.threadwise import require_async_width
from rockwise.ir.types import GLOBAL, LDS, bytes_of, dtype_of, element_type, scalar_type, vector_type
from rockwise.ir.views import has_descriptor
from rockwise.targets.archs import BUFFER_BYTES

MAX_TMA_RANK = 5
BUFFER_WIDTHS = (1, 2, 4, 8, 16)
_FEATURES = {
    "rock.elect": ("has_elect", "elect.sync"),
    "rock.tma_prefetch": ("has_tma", "TMA"),
    "rock.await_launch": ("has_dependent_launch", "dependent launches"),
}


@rule("atomic")
def _atomic(op: RockOp) -> None:
    require_flat_buffer(op, "dest", GLOBAL, LDS)
    element = op.dest.type.element_type
    require(op, op.value.type == element, f"needs a scalar of {element}, not {op.value.type}")
    require_atomic_method(op)


def _require_descriptor(op: RockOp, name: str) -> None:
    require_feature(op, "buffer_flags", "buffer descriptors")
    require(op, has_descriptor(getattr(op, name)), f"needs an array whose max_bytes is at most {BUFFER_BYTES}")


@rule("buffer_load", "buffer_store")
def _buffer_access(op: RockOp) -> None:
    is_load = op.operation.name == "rock.buffer_load"
    name, value = ("source", op.result) if is_load else ("dest", op.value)
    require_flat_buffer(op, name, GLOBAL)
    require_scalar_or_vector(op, value)
    _require_descriptor(op, name)
    element = getattr(op, name).type.element_type
    require(op, element_type(value.type) == element, f"moves {value.type}, but the buffer has {element}")
    require(op, bytes_of(value.type) in BUFFER_WIDTHS, f"moves {bytes_of(value.type)} bytes, not 1, 2, 4, 8 or 16")


@rule("set_priority")
def _set_priority(op: RockOp) -> None:
    require_feature(op, "has_wave_priorities", "priorities of waves")
    require(op, 0 <= op.level <= 3, f"needs a level from 0 to 3, not {op.level}")


@rule("lds_barrier")
def _barrier(op: RockOp) -> None:
    if op.scope == "cluster" and not kernel_of(op).arch.has_tma:  # Without clusters, it is how a producer is met.
        require_feature(op, "has_clusters", "clusters")


@rule("async_commit", "async_wait", "async_fence")
def _asynchrony(op: RockOp) -> None:
    arch = kernel_of(op).arch
    pending = op.pending if op.operation.name == "rock.async_wait" else 0
    require(op, pending >= 0, "cannot leave fewer than 0 groups pending")
    if op.kind != "copy":
        require_feature(
            op, "has_wgmma" if op.kind == "gemm" else "has_tma", f"asynchronous work of the kind '{op.kind}'"
        )
    elif not arch.async_copy_bytes:
        require_feature(op, "direct_to_lds_bytes", "asynchronous copies")
        require(op, pending == 0, f"can only wait for all copies on {arch}")


@rule("elect", "tma_prefetch", "await_launch")
def _feature_only(op: RockOp) -> None:
    require_feature(op, *_FEATURES[op.operation.name])


@rule("check_index")
def _check_index(op: RockOp) -> None:
    """The definition says all that there is to check."""


@rule("pin")
def _pin(op: RockOp) -> None:
    require_feature(op, "has_async_gemms", "asynchronous matrix instructions")
    require(op, op.value.type.rank == 1 and bytes_of(op.value.type) % 4 == 0, "takes a vector of whole registers")


@rule("mbarrier_init", "mbarrier_arrive", "mbarrier_wait")
def _mbarrier(op: RockOp) -> None:
    require_feature(op, "has_mbarriers", "mbarriers")
    require_flat_buffer(op, "barriers", LDS)
    require(op, str(op.barriers.type.element_type) == "i64", "needs 'barriers' of i64")
    if op.operation.name == "rock.mbarrier_init":
        require(op, 0 < op.count < 1 << 20, "needs a count from 1 to 2^20 - 1")
    if op.operation.name == "rock.mbarrier_arrive":
        require(op, 0 <= op.bytes < 1 << 20, "needs 'bytes' from 0 to 2^20 - 1")
        require(op, op.rank is None or not op.bytes, "expects bytes only at a barrier of its own block")


@rule("set_registers")
def _set_registers(op: RockOp) -> None:
    require_feature(op, "has_register_budgets", "register budgets")
    require(op, op.count in range(24, 257, 8), "needs a multiple of 8 from 24 to 256")


@rule("mma")
def _mma(op: RockOp) -> None:
    instruction = require_instruction(op)
    for name in "abc":
        fragment, dtype = getattr(instruction, name), getattr(instruction, f"{name}_type")
        allowed = [] if fragment is None else [str(vector_type(fragment.elements, scalar_type(dtype)))]
        allowed += ["i64"] if instruction.reads_lds and name != "c" else []
        require(op, str(getattr(op, name).type) in allowed, f"needs '{name}' of type {' or '.join(allowed)}")
    can_transpose = instruction.reads_lds and instruction.a_type.bits == 16
    require(op, can_transpose or not (op.a_mn_major or op.b_mn_major), f"takes no mn-major tile for {instruction.name}")


@rule("matrix_descriptor")
def _descriptor(op: RockOp) -> None:
    require_feature(op, "has_async_gemms", "wgmma")
    require_flat_buffer(op, "source", LDS)
    require(op, op.swizzle in (0, 32, 64, 128), "needs a swizzle of 0, 32, 64 or 128 bytes")
    are_chunks = all(offset in range(0, 1 << 18, 16) for offset in (op.leading, op.stride))
    require(op, are_chunks, "needs 'leading' and 'stride' to be multiples of 16 below 2^18")


@rule("matrix_load", "matrix_store")
def _matrix_copy(op: RockOp) -> None:
    is_load, arch = op.operation.name == "rock.matrix_load", kernel_of(op).arch
    buffer, value = ("source", op.result) if is_load else ("dest", op.value)
    require_flat_buffer(op, buffer, LDS)
    dtype = dtype_of(value.type)
    require(op, value.type.rank == 1 and dtype is dtype_of(getattr(op, buffer).type), "moves its buffer's elements")
    require(op, not op.transposed or dtype.bits == 16, "transposes only 16-bit elements")
    if is_load and op.transposed and arch.has_transposing_read:
        require(op, bytes_of(value.type) == 8, f"moves 8 bytes for each lane on {arch}")
    else:
        require_feature(op, *(("has_matrix_load", "ldmatrix") if is_load else ("has_matrix_store", "stmatrix")))
        require(op, bytes_of(value.type) in (4, 8, 16), "moves 4, 8 or 16 bytes for each lane")


@rule("peer_store")
def _peer_store(op: RockOp) -> None:
    require_feature(op, "has_clusters", "clusters")
    require_flat_buffer(op, "dest", LDS)
    type_ = op.value.type
    require(op, type_.rank == 1 and dtype_of(type_) is dtype_of(op.dest.type), "moves its buffer's elements")


@rule("async_copy")
def _async_copy(op: RockOp) -> None:
    require_flat_buffer(op, "source", GLOBAL)
    require_flat_buffer(op, "dest", LDS)
    require_same_element(op, "source", "dest")
    require_async_width(op)
    if op.shift is not None:
        _require_descriptor(op, "source")


def tma_rank(op: RockOp) -> int:
    """How many of its coordinates are no offsets of a tap."""
    count = len(op.coordinates)
    return count // 2 + 1 if op.operation.name == "rock.tma_load" and op.im2col else count


@rule("tma_load", "tma_store")
def _tma(op: RockOp) -> None:
    require_feature(op, "has_tma", "TMA")
    for name in ("dest", "barriers") if op.operation.name == "rock.tma_load" else ("source",):
        require_flat_buffer(op, name, LDS)
    if op.operation.name == "rock.tma_load" and op.multicast:
        require_feature(op, "has_clusters", "clusters")
    if op.operation.name == "rock.tma_load" and op.paired:
        require_pair(op)
    if op.operation.name == "rock.tma_load" and op.im2col:
        require(op, len(op.coordinates) in (4, 6, 8), "needs 3 to 5 coordinates, and an offset for all but two")
    require(op, 1 <= tma_rank(op) <= MAX_TMA_RANK, f"needs 1 to {MAX_TMA_RANK} coordinates")
