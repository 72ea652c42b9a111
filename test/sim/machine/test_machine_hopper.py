"""TMA, mbarriers, wgmma and clusters."""

import numpy as np
import pytest

from rockwise.abi.description import TensorMap
from rockwise.base.dtypes import as_dtype
from sim.machine.harness import aligned, faults, poisoned, random, run, without

PRELUDE = """%memory = gpu.dynamic_shared_memory : memref<?xi8, #shared>
    %base = builtin.unrealized_conversion_cast %memory : memref<?xi8, #shared> to !llvm.ptr<3>
    %leads = arith.cmpi eq, %t, %c0 : index
"""
PROXY_FENCE = "nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>, space = #nvvm.shared_space<cta>}"


def at(name, offset):
    return f"""%{name} = llvm.getelementptr %base[{offset}] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i8
        %{name}7 = llvm.addrspacecast %{name} : !llvm.ptr<3> to !llvm.ptr<7>"""


def load(target, array, barrier, corner, options=""):
    return f"""nvvm.cp.async.bulk.tensor.shared.cluster.global %{target}7, %{array}_map, %{barrier}, box[{corner}]
        {options} : !llvm.ptr<7>, !llvm.ptr"""


def wait(barrier, parity):
    return f"nvvm.mbarrier.try_wait.parity %{barrier}, {parity}, %i1000 : !llvm.ptr<3>, i32, i32"


def tensor_map(name, array, box, swizzle=0):
    sizes, strides = map(str, array.shape[::-1]), (str(x // array.itemsize) for x in array.strides[-2::-1])
    return TensorMap(name, as_dtype(array.dtype).name, tuple(sizes), tuple(strides), box, swizzle)


def descriptor(name, pointer, leading, stride, swizzle):
    fixed = leading >> 4 << 16 | stride >> 4 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62
    return f"""%{name}_address = llvm.ptrtoint %{pointer} : !llvm.ptr<3> to i32
        %{name}_short = arith.shrui %{name}_address, %i4 : i32
        %{name}_wide = arith.extui %{name}_short : i32 to i64
        %{name}_fixed = arith.constant {fixed:#x} : i64
        %{name} = arith.ori %{name}_wide, %{name}_fixed : i64"""


def wgmma(result, addend, ptx="f16", k=16, total="f32", scale="one", layouts=("row", "col")):
    struct = f"!llvm.struct<({', '.join([total] * 32)})>"
    return f"""%{result}_in = builtin.unrealized_conversion_cast %{addend} : vector<32x{total}> to {struct}
        %{result}_out = nvvm.wgmma.mma_async %da, %db, %{result}_in, <m = 64, n = 64, k = {k}>,
          D[<{total.replace("i", "s")}>, <{scale}>], A[<{ptx}>, <one>, <{layouts[0]}>],
          B[<{ptx}>, <one>, <{layouts[1]}>]
          : {struct} -> {struct}
        %{result} = builtin.unrealized_conversion_cast %{result}_out : {struct} to vector<32x{total}>"""


def as_accumulator(matrix):
    thread, i = np.indices((128, 32))
    return matrix[thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2]


def copy_box(x, out, box, source, target, swizzle=0, edit=lambda body: body):
    """Loads a box, shows shared memory as it then is, rewrites it, and stores the box."""
    size = int(np.prod(box)) * x.itemsize
    corners = " ".join(f"%k{j} = arith.constant {n} : i32" for j, n in enumerate((*source, *target)))
    names = [f"%k{j}" for j in range(2 * len(box))]
    body = f"""{PRELUDE} {corners} {at("box", "%i0")} {at("full", f"%i{size}")}
        scf.if %leads {{
          nvvm.prefetch tensormap, %x_map : !llvm.ptr
          nvvm.mbarrier.init %full, %i1 : !llvm.ptr<3>, i32
          nvvm.mbarrier.arrive.expect_tx %full, %i{size} : !llvm.ptr<3>, i32
          {load("box", "x", "full", ", ".join(names[: len(box)]))}
        }}
        gpu.barrier // set up
        {wait("full", "%i0")} // landed
        scf.for %j = %t to %c{size} step %c64 {{
          %byte = memref.load %memory[%j] : memref<?xi8, #shared>
          memref.store %byte, %seen[%j] : memref<?xi8>
          memref.store %byte, %memory[%j] : memref<?xi8, #shared>
        }}
        {PROXY_FENCE} // fence
        gpu.barrier // written
        scf.if %leads {{
          nvvm.cp.async.bulk.tensor.global.shared.cta %out_map, %box, box[{", ".join(names[len(box) :])}]
            : !llvm.ptr, !llvm.ptr<3>
          nvvm.cp.async.bulk.commit.group // commit
          nvvm.cp.async.bulk.wait_group 0 {{read}} // stored
        }}"""
    seen, maps = poisoned(size, "i8"), (tensor_map("x", x, box, swizzle), tensor_map("out", out, box, swizzle))
    run(edit(body), threads=64, shared_bytes=size + 8, maps=maps, x=x, out=out, seen=seen)
    return seen.view(x.dtype)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_boxes_are_filled_with_zeros_and_clipped(rank):
    shape, box = (2, 3, 2, 3, 12)[-rank:], (16, 4, 2, 2, 3)[:rank]
    x, surround = aligned(random(shape))[..., :9], aligned(poisoned(shape))
    source, target = (-4, 1, 0, -1, 0)[:rank], (4, 0, 1, 1, 0)[:rank]
    seen = copy_box(x, surround[..., :11], box, source, target).reshape(box[::-1])
    window = tuple(slice(4 + start, 4 + start + side) for start, side in zip(source[::-1], box[::-1], strict=True))
    np.testing.assert_array_equal(seen, np.pad(x, 4)[window])
    expected = poisoned(shape)
    part = expected[..., :11][tuple(slice(x, x + n) for x, n in zip(target[::-1], box[::-1], strict=True))]
    part[...] = seen[tuple(map(slice, part.shape))]
    np.testing.assert_array_equal(surround, expected)


@pytest.mark.parametrize(("swizzle", "rows_alike"), [(32, 4), (64, 2), (128, 1)])
def test_swizzles(swizzle, rows_alike):
    x, out, chunks = aligned(random((16, swizzle // 4))), aligned(poisoned((16, swizzle // 4))), swizzle // 16
    seen = copy_box(x, out, (swizzle // 4, 16), (0, 0), (0, 0), swizzle).reshape(16, chunks, 4)
    row, chunk = np.indices((16, chunks))
    np.testing.assert_array_equal(seen[row, chunk ^ row // rows_alike % chunks].reshape(x.shape), x)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(
    ("tag", "kind", "message"),
    [
        ("set up", "race", "sets it up"),
        ("landed", "race", "no wait"),
        ("fence", "race", "no proxy fence"),
        ("written", "race", "no barrier"),
        ("commit", "deadlock", "leaves"),
        ("stored", "deadlock", "leaves"),
    ],
)
def test_each_step_of_a_round_trip_is_needed(tag, kind, message):
    with faults(kind, message):
        copy_box(aligned(random(64)), aligned(poisoned(64)), (64,), (0,), (0,), edit=lambda body: without(body, tag))


@pytest.mark.parametrize(
    ("x", "box", "corner", "swizzle", "kind", "message"),
    [
        (aligned(random((4, 8)), offset=8), (8, 4), 0, 0, "misaligned", "address"),
        (aligned(random((4, 9))), (8, 4), 0, 0, "misaligned", "stride"),
        (aligned(random((4, 8))), (6, 4), 0, 0, "misaligned", "row"),
        (aligned(random((4, 8))), (8, 4), 2, 0, "misaligned", "column 2"),
        (aligned(random((4, 8))), (8, 257), 0, 0, "out-of-bounds", "256"),
        (aligned(random((4, 8))), (16, 4), 0, 32, "out-of-bounds", "swizzle"),
    ],
)
def test_what_the_driver_or_the_hardware_refuses(x, box, corner, swizzle, kind, message):
    with faults(kind, message):
        copy_box(x, aligned(poisoned((4, 8))), box, (corner, 0), (0, 0), swizzle)


def shared_image(operand, swizzle, k_major):
    """The bytes of a 64 x k operand, and the leading and stride offsets that describe them."""
    size, (mn, k) = operand.itemsize, np.indices(operand.shape)
    if not swizzle:  # Blocks of 8 x 16 bytes.
        along, across = (k, mn) if k_major else (mn, k)
        inner, outer = (128, 256) if k_major else (256, 128)
        offset, leading, stride = along * size // 16 * inner + across // 8 * outer + across % 8 * 16, 128, 256
        offset += along * size % 16
    elif k_major:
        offset, leading, stride = mn * swizzle + k * size, 16, 8 * swizzle
    else:
        leading, stride = 16 * swizzle, 8 * swizzle
        offset = mn * size // swizzle * leading + mn * size % swizzle + k * swizzle
    image = np.zeros(8192 // size, operand.dtype)
    image[(offset ^ offset // 128 % max(swizzle // 16, 1) * 16) // size] = operand
    return image.view(np.int8), leading, stride


def multiply_images(instruction, a, b, swizzle, k_major, total="f32", registers=None):
    (a_image, *a_strides), (b_image, *b_strides) = (shared_image(x, swizzle, k_major) for x in (a, b))
    body = f"""{PRELUDE} {at("a", "%i0")} {at("bt", "%i8192")}
        %start = arith.muli %t, %c128 : index
        %bytes = vector.load %image[%start] : memref<?xi8>, vector<128xi8>
        vector.store %bytes, %memory[%start] {{alignment = 16}} : memref<?xi8, #shared>, vector<128xi8>
        {PROXY_FENCE}
        gpu.barrier
        {descriptor("da", "a", *a_strides, swizzle)} {descriptor("db", "bt", *b_strides, swizzle)}
        %four = arith.muli %t, %c4 : index
        %held = vector.load %registers[%four] : memref<?xi32>, vector<4xi32>
        %junk = ub.poison : vector<32x{total}>
        nvvm.wgmma.fence.aligned
        {instruction}
        nvvm.wgmma.commit.group.sync.aligned
        nvvm.wgmma.wait.group.sync.aligned 0
        %own = arith.muli %t, %c32 : index
        vector.store %d, %out[%own] : memref<?x{total}>, vector<32x{total}>"""
    out, registers = poisoned((128, 32), total), np.zeros(512, "i4") if registers is None else registers
    run(body, threads=128, shared_bytes=16384, image=np.append(a_image, b_image), registers=registers, out=out)
    return out


def operands(dtype):
    return np.random.default_rng(0).integers(-4, 5, (2, 64, 256 // as_dtype(dtype).bits)).astype(as_dtype(dtype).numpy)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(
    ("ptx", "dtype", "k_major"),
    [
        ("f16", "f16", True),
        ("bf16", "bf16", False),
        ("tf32", "f32", True),
        ("s8", "i8", True),
        ("e4m3", "e4m3", True),
        ("e5m2", "e5m2", True),
    ],
)
def test_wgmma(ptx, dtype, k_major, swizzle):
    (a, b), total = operands(dtype), "i32" if ptx == "s8" else "f32"
    instruction = wgmma("d", "junk", ptx, a.shape[1], total, "zero", ("row", "col") if k_major else ("col", "row"))
    out = multiply_images(instruction, a, b, swizzle, k_major, total)
    np.testing.assert_array_equal(out, as_accumulator(a.astype(float) @ b.astype(float).T))


@pytest.mark.parametrize("transposed", [0, 1])
def test_wgmma_with_a_in_registers(transposed):
    a, b = operands("bf16")
    instruction = f"""%product = llvm.inline_asm has_side_effects
          "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 $0, $2, $3, 0, 1, 1, {transposed};", "=f,0,r,l"
          %junk, %held, %db : (vector<32xf32>, vector<4xi32>, i64) -> vector<32xf32>
        %d = llvm.inline_asm has_side_effects "", "=f,0" %product : (vector<32xf32>) -> vector<32xf32>"""
    registers = as_accumulator(np.tile(a, 4))[:, :8].copy().view(np.int32)
    out = multiply_images(instruction, np.zeros_like(a), b, 128, not transposed, registers=registers)
    np.testing.assert_array_equal(out, as_accumulator(a.astype(float) @ b.astype(float).T))


RING_POSITION = f"""%slot = arith.remui %step, %i2 : i32
    %lap = arith.divui %step, %i2 : i32
    %parity = arith.andi %lap, %i1 : i32
    %a_at = arith.muli %slot, %i4096 : i32    %b_at = arith.addi %a_at, %i2048 : i32
    %pair = arith.muli %slot, %i16 : i32      %full_at = arith.addi %pair, %i8192 : i32
    %empty_at = arith.addi %pair, %i8200 : i32
    {at("as", "%a_at")} {at("bs", "%b_at")} {at("full", "%full_at")} {at("empty", "%empty_at")}"""
# Each block multiplies its 64 rows of A by B, through a ring of two stages. It loads half of B, for both blocks.
PIPELINE = f"""{PRELUDE}
    %block = arith.index_cast %b : index to i32    %rank = arith.remui %block, %i2 : i32
    %thread = arith.index_cast %t : index to i32
    scf.if %leads {{ scf.for %step = %i0 to %i2 step %i1 : i32 {{ {RING_POSITION}
      nvvm.mbarrier.init %full, %i1 : !llvm.ptr<3>, i32
      nvvm.mbarrier.init %empty, %i2 : !llvm.ptr<3>, i32
    }} }}
    nvvm.cluster.arrive nvvm.cluster.wait // start
    %produces = arith.cmpi eq, %t, %c128 : index
    scf.if %produces {{ scf.for %step = %i0 to %i7 step %i1 : i32 {{ {RING_POSITION}
      %before = arith.xori %parity, %i1 : i32
      {wait("empty", "%before")} // empty
      nvvm.mbarrier.arrive.expect_tx %full, %i4096 : !llvm.ptr<3>, i32 // expect
      %k = arith.muli %step, %i16 : i32    %row = arith.muli %block, %i64 : i32
      {load("as", "a", "full", "%k, %row")}
      %column = arith.muli %rank, %i32 : i32    %shift = arith.muli %rank, %i1024 : i32
      %half_at = arith.addi %b_at, %shift : i32    %both = arith.constant 3 : i16
      {at("half", "%half_at")} {load("half", "w", "full", "%k, %column", "multicast_mask = %both")}
    }} }}
    %consumes = arith.cmpi ult, %t, %c128 : index
    scf.if %consumes {{
      %zero = arith.constant dense<0.0> : vector<32xf32>
      %sum = scf.for %step = %i0 to %i7 step %i1 iter_args(%acc = %zero) -> vector<32xf32> : i32 {{ {RING_POSITION}
        {wait("full", "%parity")} // full
        {descriptor("da", "as", 16, 256, 32)} {descriptor("db", "bs", 16, 256, 32)}
        nvvm.wgmma.fence.aligned // fence
        {wgmma("next", "acc")}
        nvvm.wgmma.commit.group.sync.aligned // commit
        nvvm.wgmma.wait.group.sync.aligned 1 // previous
        %few = arith.cmpi ult, %t, %c2 : index    %later = arith.cmpi ne, %step, %i0 : i32
        %releases = arith.andi %few, %later : i1
        scf.if %releases {{
          %other_at = arith.xori %empty_at, %i16 : i32    {at("other", "%other_at")}
          %peer = nvvm.mapa %other, %thread : !llvm.ptr<3> -> !llvm.ptr<7>
          nvvm.mbarrier.arrive %peer : !llvm.ptr<7> // release
        }}
        scf.yield %next : vector<32xf32>
      }}
      nvvm.wgmma.wait.group.sync.aligned 0 // last
      %own = affine.apply affine_map<(t, b) -> ((b * 128 + t) * 32)>(%t, %b)
      vector.store %sum, %out[%own] : memref<?xf32>, vector<32xf32>
    }}
    nvvm.cluster.arrive nvvm.cluster.wait // end
"""


def run_pipeline(body):
    a, w, out = aligned(random((250, 104), "f16")), aligned(random((64, 104), "f16", 1)), poisoned((4, 128, 32))
    maps = tensor_map("a", a, (16, 64), 32), tensor_map("w", w, (16, 32), 32)
    run(body, threads=160, blocks=4, cluster=2, shared_bytes=8224, maps=maps, a=a, w=w, out=out)
    product = np.pad(a.astype(float) @ w.astype(float).T, ((0, 6), (0, 0)))
    np.testing.assert_allclose(out, [as_accumulator(tile) for tile in product.reshape(4, 64, 64)], atol=1e-4)


def test_pipeline():
    run_pipeline(PIPELINE)


@pytest.mark.parametrize(
    ("tag", "kind"),
    [
        *((tag, "race") for tag in ("start", "empty", "full", "fence", "commit", "previous", "last")),
        *((tag, "deadlock") for tag in ("expect", "release", "end")),
    ],
)
def test_each_step_of_the_pipeline_is_needed(tag, kind):
    with faults(kind):
        run_pipeline(without(PIPELINE, tag))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("%full, %i4096", "%full, %i2048"), ("%full, %i4096", "%full, %i4112"), ("%empty, %i2", "%empty, %i1")],
)
def test_wrong_counts(right, wrong):
    with faults("(race|deadlock)"):
        run_pipeline(PIPELINE.replace(right, wrong))


def test_distributed_shared_memory():
    body = f"""{PRELUDE}
        %thread = arith.index_cast %t : index to i32    %offset = arith.muli %thread, %i4 : i32
        {at("own", "%offset")}
        %index = affine.apply affine_map<(t, b) -> (b * 32 + t)>(%t, %b)
        %v = memref.load %x[%index] : memref<?xf32>
        llvm.store %v, %own : f32, !llvm.ptr<3>
        nvvm.cluster.arrive nvvm.cluster.wait // written
        %rank = nvvm.read.ptx.sreg.cluster.ctarank : i32    %other = arith.xori %rank, %i3 : i32
        %peer = nvvm.mapa %own, %other : !llvm.ptr<3> -> !llvm.ptr<7>
        %w = llvm.load %peer : !llvm.ptr<7> -> f32
        memref.store %w, %x[%index] : memref<?xf32>
        nvvm.cluster.arrive nvvm.cluster.wait // read"""
    x = random((2, 4, 32))
    expected = x[:, ::-1].copy()
    run(body, blocks=8, cluster=4, shared_bytes=128, x=x)
    np.testing.assert_array_equal(x, expected)
    for tag, kind in (("written", "race"), ("read", "deadlock")):
        with faults(kind):
            run(without(body, tag), blocks=8, cluster=4, shared_bytes=128, x=x)
    relaxed = "nvvm.cluster.arrive.relaxed nvvm.cluster.wait"
    fenced = body.replace("nvvm.cluster.arrive nvvm.cluster.wait // written", f"FENCE // fence\n{relaxed}")
    run(fenced.replace("FENCE", 'llvm.fence syncscope("cluster") acq_rel'), blocks=8, cluster=4, shared_bytes=128, x=x)
    with faults("race"):
        run(without(fenced, "fence"), blocks=8, cluster=4, shared_bytes=128, x=x)


@pytest.mark.parametrize("by_producer", [False, True])
@pytest.mark.parametrize(
    ("access", "noun"),
    [
        ("%v = memref.load %memory[%t] : memref<?xi8, #shared> memref.store %v, %seen[%t] : memref<?xi8>", "read"),
        ("%v = memref.load %seen[%t] : memref<?xi8> memref.store %v, %memory[%t] : memref<?xi8, #shared>", "write"),
    ],
)
def test_a_tma_load_must_be_fenced_from_plain_accesses(access, noun, by_producer):
    fence = f"{PROXY_FENCE} // fence"
    fill = f"""nvvm.mbarrier.arrive.expect_tx %full, %i64 : !llvm.ptr<3>, i32 {load("box", "x", "full", "%i0")}"""
    body = f"""{PRELUDE} {at("box", "%i0")} {at("full", "%i64")}
        scf.if %leads {{ nvvm.mbarrier.init %full, %i1 : !llvm.ptr<3>, i32 {fill} }}
        gpu.barrier {wait("full", "%i0")}
        {access}
        {"" if by_producer else fence}
        gpu.barrier
        scf.if %leads {{
          {fence if by_producer else ""}
          {fill}
        }}
        {wait("full", "%i1")}"""
    x, seen = aligned(random(64, "i8")), poisoned(64, "i8")
    options = {"threads": 64, "shared_bytes": 72, "maps": (tensor_map("x", x, (64,)),), "x": x, "seen": seen}
    run(body, **options)
    np.testing.assert_array_equal(seen, x if noun == "read" else -77)
    with faults("race", f"the {noun} by .* no proxy fence"):
        run(without(body, "fence"), **options)


SET_UP = f"""{PRELUDE} {at("flag", "%i0")} {at("done", "%i8")}
    scf.if %leads {{
      nvvm.mbarrier.init %flag, %i1 : !llvm.ptr<3>, i32
      nvvm.mbarrier.init %done, %i32 : !llvm.ptr<3>, i32
    }}
    gpu.barrier
"""


def test_a_parity_wait_must_not_be_able_to_pass_a_phase_early():
    body = f"""{SET_UP}
        %follows = arith.cmpi uge, %t, %c32 : index
        scf.if %leads {{ nvvm.mbarrier.arrive %flag : !llvm.ptr<3> }}
        gpu.barrier // between the phases
        scf.if %leads {{ nvvm.mbarrier.arrive %flag : !llvm.ptr<3> }}
        scf.if %follows {{ {wait("flag", "%i1")} }}"""
    run(body, threads=64, shared_bytes=16)
    with faults("race", "would pass at once"):
        run(without(body, "between the phases"), threads=64, shared_bytes=16)


def test_one_lane_speaks_for_its_warp_only_after_they_meet():
    body = f"""{SET_UP}
        %writes = arith.cmpi ult, %t, %c32 : index    %lane = gpu.lane_id    %all = arith.constant -1 : i32
        %data = memref.view %memory[%c16][] : memref<?xi8, #shared> to memref<32xi32, #shared>
        scf.if %writes {{
          memref.store %i7, %data[%lane] : memref<32xi32, #shared>
          nvvm.bar.warp.sync %all : i32 // meet
          scf.if %leads {{ nvvm.mbarrier.arrive %flag : !llvm.ptr<3> }}
        }} else {{
          {wait("flag", "%i0")}
          %v = memref.load %data[%lane] : memref<32xi32, #shared>
          memref.store %v, %out[%lane] : memref<?xi32>
        }}"""
    out = poisoned(32, "i32")
    run(body, threads=64, shared_bytes=144, out=out)
    assert (out == 7).all()
    with faults("race", "thread 33 .* write by thread 1 "):
        run(without(body, "meet"), threads=64, shared_bytes=144, out=out)


def test_data_must_keep_off_mbarriers():
    with faults("race", "writes over the mbarrier at byte 8"):
        run(f"{SET_UP} llvm.store %i0, %done : i32, !llvm.ptr<3>", shared_bytes=16)


def test_wgmma_needs_its_whole_warpgroup():
    with faults("deadlock", "only 96 of its 128"):
        run("%some = arith.cmpi uge, %t, %c32 : index  scf.if %some { nvvm.wgmma.fence.aligned }", threads=128)
