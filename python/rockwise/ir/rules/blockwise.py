"""Rules for the block level."""

from __future__ import annotations

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.effects import accesses, is_pure
from rockwise.ir.facts import Agreement, agreement_on, convergence_at
from rockwise.ir.rules.checks import (
    kernel_of,
    require,
    require_atomic_method,
    require_divides,
    require_flat_buffer,
    require_instruction,
    require_operand_types,
    require_pair,
    require_same_element,
    require_store_method,
    require_tile,
    require_view,
    rule,
)
from rockwise.ir.structure import ancestors, blocks_of, children, defining_op, parent_of, users, walk
from rockwise.ir.tilings import accel_tiling, fma_tiling, reduction_members
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, Space, dtype_of, space_of
from rockwise.ir.views import RegisterTile, buffer_of, is_register_tile
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import PIECE_SCALES
from rockwise.targets.archs import PAIR
from rockwise.targets.matrix import suits_a_pair

MAX_DEPTH = 32
CHANNEL_LOADS = ("rock.blockwise_load_tile", "rock.blockwise_gather")


def require_convergence(op: RockOp) -> None:
    is_converged = convergence_at(op.operation) >= Agreement.BLOCK or _is_producer_loop(op.operation)
    require(
        op, is_converged, "must be reached by the whole block, but a branch or loop around it depends on the thread"
    )


def _is_producer_loop(op: ir.Operation) -> bool:
    """One thread runs a producer warpgroup's copy of the loops. Any blockwise op in them is still refused."""
    branches = [blocks_of(x)[1:] for x in ancestors(op) if "rock.roles" in x.attributes]
    return op.name == "rock.pipelined_loop" and any(
        x.block in other for other in branches for x in ancestors(op) if x.parent
    )


def _require_copy(op: RockOp, source: tuple[int, ...], dest: tuple[int, ...]) -> None:
    require(op, source == dest, f"copies a tile of shape {list(source)} to one of shape {list(dest)}")
    require_same_element(op, "source", "dest")
    require(op, space_of(op.source.type) != space_of(op.dest.type), "copies only between different address spaces")


def _require_distribution(op: RockOp, name: str, wanted: Distribution) -> None:
    matches = RegisterTile.of(getattr(op, name)).distribution.matches(wanted)
    require(op, matches, f"needs '{name}' in the distribution that its tiling gives; use rock.convert_layout")


@rule("blockwise_load_tile")
def _load_tile(op: RockOp) -> None:
    _require_copy(op, require_tile(op, "source", GLOBAL, LDS), require_tile(op, "dest", LDS, REGISTERS))
    if op.async_:
        arch = kernel_of(op).arch
        require(op, space_of(op.dest.type) == LDS, "can be async only from global memory to LDS")
        require(op, arch.async_copy_bytes or arch.direct_to_lds_bytes, f"cannot be async on {arch}")


@rule("blockwise_store_tile")
def _store_tile(op: RockOp) -> None:
    _require_copy(op, require_tile(op, "source", REGISTERS, LDS), require_tile(op, "dest", LDS, GLOBAL))
    require_store_method(op)


def _require_indices(op: RockOp, view: str, shape: tuple[int, ...], *spaces: Space) -> None:
    slabs = require_view(op, view, *spaces)
    require(op, slabs[1:] == shape, f"needs '{view}' to have one axis to index, and then the shape {list(shape)}")
    require(op, require_tile(op, "indices", REGISTERS) == shape, f"needs 'indices' of the shape {list(shape)}")
    require(op, str(op.indices.type.element_type) in ("i32", "i64"), "needs 'indices' of i32 or i64")


def _require_alike(op: RockOp, name: str, other: str) -> None:
    require_tile(op, name, REGISTERS)
    is_alike = RegisterTile.of(getattr(op, name)).distribution.matches(RegisterTile.of(getattr(op, other)).distribution)
    require(op, is_alike, f"needs '{name}' in the distribution of '{other}'; use rock.convert_layout")


def _require_indexed_copy(op: RockOp, view: str, tile: str, *spaces: Space) -> None:
    is_read_to_registers = tile == "dest" and is_register_tile(op.dest)
    _require_indices(op, view, require_tile(op, tile, *spaces), GLOBAL, *[LDS] * is_read_to_registers)
    require_same_element(op, "source", "dest")
    if is_register_tile(getattr(op, tile)):
        _require_alike(op, "indices", tile)
    registers = RegisterTile.of(op.indices).distribution.registers
    fits = op.run > 0 and op.run.bit_count() == 1 and registers % op.run == 0
    require(op, fits, f"has run = {op.run}, but it must be a power of two that divides {registers}")


@rule("blockwise_gather")
def _gather(op: RockOp) -> None:
    _require_indexed_copy(op, "source", "dest", REGISTERS, LDS)
    if op.async_:
        require(op, space_of(op.dest.type) == LDS, "can be async only to LDS")
        require(op, kernel_of(op).arch.async_copy_bytes, f"cannot be async on {kernel_of(op).arch}")


@rule("blockwise_scatter")
def _scatter(op: RockOp) -> None:
    _require_indexed_copy(op, "dest", "source", REGISTERS)
    require_store_method(op)


@rule("blockwise_atomic")
def _atomic(op: RockOp) -> None:
    shape = require_tile(op, "source", REGISTERS)
    if op.indices is None:
        require(op, require_tile(op, "dest", GLOBAL, LDS) == shape, f"needs 'dest' of the shape {list(shape)}")
    else:
        _require_indices(op, "dest", shape, GLOBAL, LDS)
    given = [name for name in ("indices", "old", "expected") if getattr(op, name) is not None]
    for name in given:
        _require_alike(op, name, "source")
    require_same_element(op, "source", "dest", *(name for name in given if name != "indices"))
    require_atomic_method(op)


@rule("blockwise_fill")
def _fill(op: RockOp) -> None:
    require_flat_buffer(op, "dest", LDS)
    require_divides(op, op.value, op.dest)
    require_same_element(op, "dest", "value")


@rule("blockwise_iota")
def _iota(op: RockOp) -> None:
    rank = len(require_tile(op, "dest", REGISTERS))
    require(op, 0 <= op.axis < rank, f"has axis {op.axis}, but the tile has rank {rank}")
    require(op, str(op.dest.type.element_type) in ("i32", "i64", "index"), "needs a tile of i32, i64 or index")


@rule("convert_layout")
def _convert_layout(op: RockOp) -> None:
    source, dest = require_tile(op, "source", REGISTERS), require_tile(op, "dest", REGISTERS)
    broadcasts = len(source) == len(dest) and all(a in (1, b) for a, b in zip(source, dest, strict=True))
    require(op, broadcasts, f"cannot broadcast the shape {list(source)} to {list(dest)}")
    require_same_element(op, "source", "dest")


@rule("blockwise_gemm_accel")
def _gemm_accel(op: RockOp) -> None:
    instruction = require_instruction(op)
    a = require_tile(op, "a", *([LDS] if instruction.uses_tensor_memory else [LDS, REGISTERS]), rank=2)
    b = require_tile(op, "b", *([LDS] if instruction.reads_lds else [LDS, REGISTERS]), rank=2)
    m, n = require_tile(op, "c", REGISTERS, rank=2)
    require_operand_types(op, instruction)
    k = a[1] * instruction.a_type.per_storage
    if op.paired:
        can_pair = instruction.uses_tensor_memory and suits_a_pair(m, n)
        require(op, can_pair, f"cannot be paired with {instruction.name}")
        require_pair(op)
    agree = a[0] == m and b[1] * (PAIR if op.paired else 1) == n and b[0] * instruction.b_type.per_storage == k
    require(op, agree, f"cannot add {list(a)} x {list(b)} to {[m, n]}")
    require(op, len(op.waves) == 2, "needs 'waves' along m and along n")
    run = instruction.a.run
    require(op, op.k_pack >= 0 and op.k_pack % run == 0, f"needs a k_pack that is a multiple of {run}")
    tiling, threads = accel_tiling(op), kernel_of(op).threads
    require(op, tiling.packed == 1 or instruction.can_pack, f"cannot pack k with {instruction.name}")
    require(op, tiling.threads == threads, f"has waves for {tiling.threads} threads, but the block has {threads}")
    require(op, k % tiling.k_step == 0, f"has k = {k}, which is no multiple of its step of {tiling.k_step}")
    require(op, not op.async_ or instruction.reads_lds, f"cannot be async with {instruction.name}")
    if instruction.uses_tensor_memory:
        require(op, (m, n) == (instruction.m, instruction.n), f"needs a tile of one {instruction.name}, not {[m, n]}")
        require(op, not op.async_, f"cannot be async with {instruction.name}")
    _require_distribution(op, "c", tiling.c)
    for name, distribution in (("a", tiling.a), ("b", tiling.b)):
        if is_register_tile(getattr(op, name)):
            _require_distribution(op, name, distribution(k))
    if scale_type := instruction.scale_type:
        blocks, spaces = k // instruction.scale_block, [LDS] if instruction.uses_tensor_memory else [LDS, GLOBAL]
        are_whole = not instruction.uses_tensor_memory or blocks % PIECE_SCALES == 0
        require(op, are_whole, f"has k = {k}, which is no multiple of {PIECE_SCALES * instruction.scale_block}")
        for name, wanted in (("a_scale", (m, blocks)), ("b_scale", (blocks, n))):
            require(op, require_tile(op, name, *spaces) == wanted, f"needs '{name}' of shape {list(wanted)}")
            require(op, dtype_of(getattr(op, name).type) is scale_type, f"needs {scale_type.mlir} elements in '{name}'")


@rule("blockwise_gemm")
def _gemm(op: RockOp) -> None:
    a, b = require_tile(op, "a", LDS, rank=3), require_tile(op, "b", LDS, rank=3)
    m, n = require_tile(op, "c", REGISTERS, rank=2)
    require(op, a[1] == m and b == (a[0], n, a[2]), f"cannot add {list(a)} x {list(b)} to {[m, n]}")
    require(op, len(op.per_thread) == 2, "needs 'per_thread' along m and along n")
    require(op, op.k_step > 0 and a[0] % op.k_step == 0, f"has k_step = {op.k_step}, which does not divide {a[0]}")
    c_type = dtype_of(op.c.type)
    for name in "ab":
        dtype = dtype_of(getattr(op, name).type)
        widens = dtype is c_type or (dtype.is_float == c_type.is_float and dtype.bits < c_type.bits)
        require(op, widens and c_type.bits > 8, f"cannot sum products of {dtype} in {c_type}")
    _require_distribution(op, "c", fma_tiling(op).c)


@rule("blockwise_broadcast_reduce")
def _reduce(op: RockOp) -> None:
    shape, members = require_tile(op, "source", REGISTERS), reduction_members(op)
    require(op, 0 <= op.axis < len(shape), f"has axis {op.axis}, but the tile has rank {len(shape)}")
    reduced = (*shape[: op.axis], 1, *shape[op.axis + 1 :])
    for suffix in ("", "1", "2"):
        names = [f"{role}{suffix}" for role in ("source", "dest", "extra")]
        given = [name for name in names if getattr(op, name) is not None]
        if given:
            require(op, given[:2] == names[:2], f"needs both '{names[0]}' and '{names[1]}'")
            require(op, require_tile(op, names[0], REGISTERS) == shape, f"needs '{names[0]}' of shape {list(shape)}")
            same = RegisterTile.of(getattr(op, names[0])).distribution.matches(RegisterTile.of(op.source).distribution)
            require(op, same, f"needs '{names[0]}' in the distribution of 'source'")
            for name in given[1:]:
                fits = require_tile(op, name, REGISTERS) in (shape, reduced)
                require(op, fits, f"needs '{name}' of shape {list(shape)} or {list(reduced)}")
            require_same_element(op, *given)
    if op.across_cluster and (kernel := kernel_of(op)).cluster > 1:
        is_in_step = convergence_at(op.operation) == Agreement.CLUSTER and not walk(kernel.op, "rock.channel")
        require(op, is_in_step, "must be reached by the whole cluster, in a kernel without channels")
    types = [member.source.type.element_type for member in members]
    for type_ in types:
        dtype = dtype_of(type_)
        require(op, str(type_) != "index" and (dtype.bits > 8 or not dtype.is_float), f"cannot reduce {type_}")
    if op.method != "region":
        require(op, len(members) == 1 and op.combine is None, "reduces tuples, or takes a region, only by 'region'")
        return
    block = op.combine
    takes = block is not None and len(op.operation.regions[0].blocks) == 1 and [x.type for x in block.arguments]
    require(op, takes == 2 * types, "needs a region whose arguments are the members of two tuples")
    *body, last = children(block)
    require(op, last.name == "gpu.yield" and [x.type for x in last.operands] == types, "must yield one tuple")
    require(op, all(x.name.startswith(("arith.", "math.")) for x in body), "takes only arithmetic in its region")
    are_numbers = all(isinstance(identity, int | float) for identity in op.identities)
    require(op, are_numbers and len(op.identities) == len(members), "needs an identity for each member")


@rule("pipelined_loop")
def _pipelined_loop(op: RockOp) -> None:
    require(op, agreement_on(op.count) >= Agreement.BLOCK, "needs a count that is the same in every thread")


@rule("channel")
def _channel(op: RockOp) -> None:
    require(op, 1 <= op.depth <= MAX_DEPTH, f"needs a depth from 1 to {MAX_DEPTH}, not {op.depth}")
    body = children(op.loads)[:-1]
    loads = [RockOp(each) for each in body if each.name in CHANNEL_LOADS]
    only_loads = all(is_pure(each) and each.name != "rock.alloc" for each in body if each.name not in CHANNEL_LOADS)
    spaces = {(space_of(load.source.type), space_of(load.dest.type)) for load in loads}
    require(op, only_loads and spaces == {(GLOBAL, LDS)}, "holds loads from global memory to LDS, and nothing else")
    buffers = [buffer_of(load.dest) for load in loads]
    require(op, len(set(buffers)) == len(buffers), "needs a buffer for each of its loads")
    for buffer in buffers:
        alloc = defining_op(buffer)
        is_beside = alloc is not None and alloc.name == "rock.alloc" and alloc.block == op.operation.block
        require(op, is_beside, "needs its buffers to be allocated in its own block")
        by_views = all(user.name == "rock.transform" for user in users(buffer))
        require(op, by_views, "needs its buffers to be used only through rock.transform")
    sources: list[ir.Value] = [buffer_of(load.source) for load in loads]
    for access in accesses(kernel_of(op).op):
        if access.is_write and parent_of(access.op) != op.operation:
            require(op, access.buffer not in buffers, f"has a buffer that '{access.op.name}' also writes")
            require(op, access.buffer not in sources, f"loads early from an array that '{access.op.name}' writes")
