"""What each synchronisation and copy op is on NVIDIA."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import arith, llvm, nvvm

from rockwise.ir.control import block_id
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, from_elements, select
from rockwise.ir.rules.instructions import tma_rank
from rockwise.ir.types import bytes_of, dtype_of, element_type, integer_type
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.passes import nvidia_tcgen05
from rockwise.passes.base import Lowering
from rockwise.passes.nvidia_mma import attribute, lower_mma, lower_pin, unpack
from rockwise.passes.pointers import address_in

_ALL_LANES = -1
_CONSUMER_BARRIER = 1  # Barrier 0 is the whole launch's.
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}  # A tensor map numbers them the other way round.
_TCGEN05_DESCRIPTOR = 1 << 46  # All that sets it apart from wgmma's.
_SECOND_OF_PAIR = 1 << 24  # The lowest bit of the rank, in an address of shared memory.
_SUSPEND_TICKS = 10_000_000  # How long one try of an mbarrier wait may sleep.


def _word(value: ir.Value | int) -> ir.Value:
    return (constant(value, integer_type(32)) if isinstance(value, int) else Number(value).cast(integer_type(32))).value


def _in_cluster_space() -> ir.Type:
    return ir.Type.parse("!llvm.ptr<7>")


def from_first_lane(word: Number) -> Number:
    return Number(nvvm.shfl_sync(word.type, _word(_ALL_LANES), word.value, _word(0), _word(31), nvvm.ShflKind.idx))


def _barrier(op: RockOp) -> None:
    kernel = KernelFunction.current()
    if op.scope == "wave":
        nvvm.bar_warp_sync(_word(_ALL_LANES))
    elif op.scope == "cluster" and kernel.cluster > 1:
        (nvvm.cluster_arrive_relaxed if op.relaxed else nvvm.cluster_arrive)()
        nvvm.cluster_wait()
    elif op.scope == "block" and kernel.threads < math.prod(kernel.block):
        nvvm.BarrierOp(None, barrierId=_word(_CONSUMER_BARRIER), numberOfThreads=_word(kernel.threads))
    else:
        ir.Operation.create("gpu.barrier")


def _commit(op: RockOp) -> None:
    commits = {
        "copy": nvvm.cp_async_commit_group,
        "store": nvvm.cp_async_bulk_commit_group,
        "gemm": nvvm.wgmma_commit_group_sync_aligned,
    }
    commits[op.kind]()


def _wait(op: RockOp) -> None:
    if op.kind == "store":
        nvvm.cp_async_bulk_wait_group(op.pending, read=True)
    else:
        (nvvm.cp_async_wait_group if op.kind == "copy" else nvvm.wgmma_wait_group_sync_aligned)(op.pending)


def _fence(op: RockOp) -> None:
    if op.kind == "lds":
        nvvm.fence_proxy(attribute("proxy_kind<async.shared>"), space=attribute("shared_space<cta>"))
    else:
        (nvvm.wgmma_fence_aligned if op.kind == "gemm" else nvvm.fence_mbarrier_init)()


def _mbarrier_init(op: RockOp) -> None:
    nvvm.mbarrier_init(address_in(op.barriers, op.index), _word(op.count))


def _mbarrier_arrive(op: RockOp) -> None:
    kernel, barrier = KernelFunction.current(), address_in(op.barriers, op.index)
    if op.bytes:
        nvvm.MBarrierArriveExpectTxOp(None, barrier, _word(op.bytes))
    elif op.rank is None and not (kernel.cluster > 1 and kernel.arch.has_wgmma):
        nvvm.MBarrierArriveOp(None, barrier)
    else:  # In a cluster, one local arrival makes ptxas take all wgmma descriptors out of its uniform registers.
        rank = (block_id() % kernel.cluster).value if op.rank is None else op.rank
        nvvm.MBarrierArriveOp(None, nvvm.mapa(_in_cluster_space(), barrier, _word(rank)))


def _mbarrier_wait(op: RockOp) -> None:
    nvvm.mbarrier_try_wait_parity(address_in(op.barriers, op.index), _word(op.parity), _word(_SUSPEND_TICKS))


def _set_registers(op: RockOp) -> None:
    nvvm.setmaxregister(op.count, nvvm.SetMaxRegisterAction[op.action])


def _descriptor(op: RockOp) -> Number:
    """The address field has 14 bits. All of LDS fits in them, so adding chunks never carries into the next."""
    word, wide = integer_type(32), integer_type(64)
    base = Number(llvm.ptrtoint(word, address_in(op.source))).shift_right_unsigned(4) & 0x3FFF
    low = base + (op.leading // CHUNK_BYTES << 16) + Number(op.chunks).cast(word)
    high = op.stride // CHUNK_BYTES << 32 | _SWIZZLE_CODES[op.swizzle] << 62
    version = _TCGEN05_DESCRIPTOR if KernelFunction.current().arch.tensor_memory_columns else 0
    return low.cast(wide, unsigned=True) | (high | version)


def _matrix_form(op: RockOp) -> tuple[ir.Attribute, ...]:
    layout = attribute(f"mma_layout<{'col' if op.transposed else 'row'}>")
    return layout, attribute("ld_st_matrix_shape<m = 8, n = 8>"), attribute("ld_st_matrix_elt_type<b16>")


def _matrix_load(op: RockOp) -> Number:
    count, word = bytes_of(op.result.type) // 4, integer_type(32)
    result = word if count == 1 else llvm.StructType.get_literal([word] * count)
    loaded = Number(nvvm.ldmatrix(result, address_in(op.source, op.offset), count, *_matrix_form(op)))
    return from_elements([loaded] if count == 1 else unpack(loaded, word, count)).bitcast(element_type(op.result.type))


def _matrix_store(op: RockOp) -> None:
    words = Number(op.value).bitcast(integer_type(32)).elements()
    nvvm.stmatrix(address_in(op.dest, op.offset), [word.value for word in words], *_matrix_form(op))


def _peer_store(op: RockOp) -> None:
    address = nvvm.mapa(_in_cluster_space(), address_in(op.dest, op.offset), _word(op.rank))
    llvm.store(op.value, address, alignment=math.gcd(bytes_of(op.value.type), CHUNK_BYTES))


def _async_copy(op: RockOp) -> None:
    size, valid = op.width * dtype_of(op.source.type).bytes, Number(op.valid)
    copied = None if valid.constant else select(valid, Number(_word(size)), 0).value
    modifier = nvvm.LoadCacheModifierKind.CG if size == CHUNK_BYTES else nvvm.LoadCacheModifierKind.CA
    dest, source = address_in(op.dest, op.dest_offset), address_in(op.source, op.source_offset)
    nvvm.CpAsyncOp(dest, source, size, modifier, cpSize=copied)


def _tma_load(op: RockOp) -> None:
    dest, is_local = address_in(op.dest, op.offset), not KernelFunction.current().arch.has_clusters
    dest = dest if is_local else llvm.addrspacecast(_in_cluster_space(), dest)
    rank, barrier = tma_rank(op), address_in(op.barriers, op.index)
    coordinates = [_word(coordinate) for coordinate in op.coordinates[:rank]]
    offsets = [arith.index_cast(integer_type(16), offset) for offset in op.coordinates[rank:]]
    if op.paired:
        mask = constant(~_SECOND_OF_PAIR, integer_type(64)).value
        barrier = ir.Operation.create("llvm.intr.ptrmask", [barrier.type], [barrier, mask]).result
    nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
        dest,
        op.tensor_map,
        coordinates,
        barrier,
        offsets,
        mode=nvvm.TMALoadMode.IM2COL if op.im2col else None,
        multicastMask=nvidia_tcgen05.whole_cluster() if op.multicast else None,
        group=nvidia_tcgen05.cta_group(op),
        isCTAOnly=is_local or None,  # On sm_120, ptxas makes a call of a copy that may reach another block.
    )


def _tma_store(op: RockOp) -> None:
    coordinates = [_word(coordinate) for coordinate in op.coordinates]
    nvvm.CpAsyncBulkTensorSharedCTAToGlobalOp(op.tensor_map, address_in(op.source, op.offset), coordinates)


def _await_launch(op: RockOp) -> None:
    nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
    nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)


def _tma_prefetch(op: RockOp) -> None:
    nvvm.PrefetchOp(op.tensor_map, tensormap=True)


LOWERINGS: dict[str, Lowering] = {
    "lds_barrier": _barrier,
    "async_commit": _commit,
    "async_wait": _wait,
    "async_fence": _fence,
    "pin": lower_pin,
    "mbarrier_init": _mbarrier_init,
    "mbarrier_arrive": _mbarrier_arrive,
    "mbarrier_wait": _mbarrier_wait,
    "elect": lambda op: Number(nvvm.elect_sync(op.result.type)),
    "set_registers": _set_registers,
    "mma": lower_mma,
    "matrix_descriptor": _descriptor,
    "matrix_load": _matrix_load,
    "matrix_store": _matrix_store,
    "peer_store": _peer_store,
    "async_copy": _async_copy,
    "tma_load": _tma_load,
    "tma_store": _tma_store,
    "await_launch": _await_launch,
    "tma_prefetch": _tma_prefetch,
    **nvidia_tcgen05.LOWERINGS,
}
