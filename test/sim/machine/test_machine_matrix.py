"""Matrix instructions. The AMD layouts come from AMD's calculator, and the others from the vendors' tables."""

import gzip
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from rockwise.base.dtypes import as_dtype
from sim.machine.harness import aligned, faults, per_lane, poisoned, random, run, without

TABLES = json.loads(gzip.decompress((Path(__file__).parents[2] / "data" / "amd_matrix_layouts.json.gz").read_bytes()))
INSTRUCTIONS = {
    f"{arch}-{name}": entry
    for arch, family in TABLES["architectures"].items()
    for name, entry in family["instructions"].items()
}


def small_integers(shape, seed):
    """Exact in every type, and so are the sums of their products."""
    return np.random.default_rng(seed).integers(-3, 4, shape)


def held(matrix, places, dtype):
    places = np.array(places)
    return matrix[places[..., 0], places[..., 1]].astype(as_dtype(dtype).numpy)


def table(lanes, elements, place):
    return [[place(lane, e) for e in range(elements)] for lane in range(lanes)]


def pack_nibbles(rows):
    codes = rows.view(np.uint8) & 15
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int8)


def check_amd(arch, name, entry):
    m, k, types = entry["m"], entry["k"], {x: t.replace("iu", "i") for x, t in entry["types"].items()}
    a, b, c = small_integers((m, k), 0), small_integers((k, m), 1), small_integers((m, m), 2)
    operands, lines, spelt = {}, [], []
    for operand, matrix in (("A", a), ("B", b)):
        type, count = types[operand], len(entry[operand][0])
        rows = operands[operand] = held(matrix, entry[operand], type.replace("i4", "i8"))
        spelt.append(type if count == 1 else f"vector<{count}x{type}>")
        if type == "i4":
            operands[operand] = pack_nibbles(rows)
            lines.append(f"%{operand}1 = vector.bitcast %{operand} : vector<{count // 2}xi8> to {spelt[-1]}")
        else:
            position = "0" if count == 1 else ""
            lines.append(
                f"%{operand}1 = vector.extract %{operand}[{position}] : {spelt[-1]} from vector<{count}x{type}>"
            )
    addend = held(c, entry["CD"], types["C"])
    spacing = entry["slots"]["CD"][1][0] // (8 * addend.itemsize) if "slots" in entry else 1
    addend = addend.repeat(spacing, axis=1)
    op = "wmma" if "wmma" in name else "mfma"
    options = "" if op == "wmma" else "{reducePrecision} " * ("xf32" in name) + "blgp = none"
    lines.append(f"%result = amdgpu.{op} {m}x{m}x{k} %A1 * %B1 + %C {options}")
    lines.append(f": {', '.join(spelt)}, vector<{addend.shape[1]}x{types['C']}>")
    result = per_lane("\n".join(lines), arch, poisoned(addend.shape, types["C"]), len(addend), C=addend, **operands)
    np.testing.assert_array_equal(result[:, ::spacing], held(a @ b + c, entry["CD"], types["C"]))


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_amd_instruction(name):
    check_amd(name.split("-")[0], name, INSTRUCTIONS[name])


def cdna_accumulator(m):
    return INSTRUCTIONS[f"gfx942-v_mfma_f32_{m}x{m}x{256 // m}_f16"]["CD"]


@pytest.mark.parametrize(("m", "k", "dtype"), [(16, 32, "f16"), (32, 16, "bf16"), (16, 64, "i8"), (32, 32, "i8")])
def test_gfx950_dense(m, k, dtype):
    count = m * k // 64
    entry = {"m": m, "k": k, "types": {"A": dtype, "B": dtype, "C": "i32" if dtype == "i8" else "f32"}}
    entry["A"] = table(64, count, lambda lane, e: (lane % m, lane // m * count + e))
    entry["B"], entry["CD"] = np.flip(entry["A"], 2), cdna_accumulator(m)
    check_amd("gfx950", "mfma", entry)


@pytest.mark.parametrize(("m", "k"), [(16, 128), (32, 64)])
@pytest.mark.parametrize("formats", [("e2m1", "e2m1"), ("e4m3", "e5m2"), ("e4m3", "e2m1")])
def test_scaled_mfma(m, k, formats):
    operands, lines, values, spelt = {}, [], [], []
    for seed, (name, dtype) in enumerate(zip("AB", formats, strict=True)):
        data, exponents = small_integers((m, k), seed), small_integers((m, k // 32), seed + 2)
        values.append(data * 2.0 ** exponents.repeat(32, axis=1))
        fp4 = table(64, 32, lambda lane, e: (lane % m, 32 * (lane // m) + e))
        fp8 = table(64, 32, lambda lane, e: (lane % m, k // 2 * (e // 16) + 16 * (lane // m) + e % 16))
        operands[name] = pack_nibbles(held(data, fp4, dtype)) if dtype == "e2m1" else held(data, fp8, dtype).view("i1")
        scales = np.full((64, 4), 255, np.uint8)
        scales[:, seed + 1] = [127 + exponents[lane % m, lane // m] for lane in range(64)]
        operands[f"s{name}"] = scales.view(ml_dtypes.float8_e8m0fnu)
        type = f"vector<32x{as_dtype(dtype).mlir}>"
        lines.append(f"%{name}1 = vector.bitcast %{name} : vector<{operands[name].shape[1]}xi8> to {type}")
        spelt += ["vector<4xf8E8M0FNU>", type]
    c = small_integers((m, m), 9)
    addend = held(c, cdna_accumulator(m), "f32")
    lines.append(f"%result = amdgpu.scaled_mfma {m}x{m}x{k} (%sA[1] * %A1) * (%sB[2] * %B1) + %C")
    lines.append(f": {', '.join(spelt)}, vector<{addend.shape[1]}xf32>")
    result = per_lane("\n".join(lines), "gfx950", poisoned(addend.shape), 64, C=addend, **operands)
    np.testing.assert_array_equal(result, held(values[0] @ values[1].T + c, cdna_accumulator(m), "f32"))


def test_gfx11_needs_its_operands_twice():
    body = "%result = amdgpu.wmma 16x16x16 %x * %x + %z : vector<16xf16>, vector<16xf16>, vector<8xf32>"
    with faults("uninitialized", "lane 16 away"):
        per_lane(body, "gfx1100", poisoned((32, 8)), 32, x=random((32, 16), "f16"), z=random((32, 8)))


# By the bits of an element: A's (row, k) and B's (k, n), from g = lane / 4, q = lane % 4 and the element i.
MMA_OPERANDS = {
    8: (
        lambda g, q, i: (g + 8 * (i // 4 % 2), 16 * (i // 8) + 4 * q + i % 4),
        lambda g, q, i: (16 * (i // 4) + 4 * q + i % 4, g),
    ),
    16: (
        lambda g, q, i: (g + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * q + i % 2),
        lambda g, q, i: (8 * (i // 2) + 2 * q + i % 2, g),
    ),
    32: (lambda g, q, i: (g + 8 * (i % 2), q + 4 * (i // 2)), lambda g, q, i: (q + 4 * i, g)),
    64: (lambda g, q, i: (g, q), lambda g, q, i: (q, g)),
}


def quads(elements, place):
    return table(32, elements, lambda lane, i: place(lane // 4, lane % 4, i))


@pytest.mark.parametrize(
    ("ptx", "dtype", "m", "k"),
    [
        ("f16", "f16", 16, 16),
        ("f16", "f16", 16, 8),
        ("bf16", "bf16", 16, 16),
        ("tf32", "f32", 16, 8),
        ("s8", "i8", 16, 32),
        ("f64", "f64", 8, 4),
        ("e4m3", "e4m3", 16, 32),
    ],
)
def test_mma_sync(ptx, dtype, m, k):
    a, b, c = small_integers((m, k), 0), small_integers((k, 8), 1), small_integers((m, 8), 2)
    a_place, b_place = MMA_OPERANDS[as_dtype(dtype).bits]
    c_places, total = quads(m // 4, lambda g, q, i: (g + 8 * (i // 2), 2 * q + i % 2)), {"s8": "i32", "f64": "f64"}
    total, word = total.get(ptx, "f32"), "f64" if ptx == "f64" else "i32"
    blur = 1 + 2.0**-12 if ptx == "tf32" else 1  # Below the last bit of tf32.
    operands = {
        "A": held(a * blur, quads(m * k // 32, a_place), dtype).view(as_dtype(word).numpy),
        "B": held(b, quads(k // 4, b_place), dtype).view(as_dtype(word).numpy),
        "C": held(c, c_places, total),
    }
    lines, lists, register = [], [], "vector<2xf16>" if ptx == "f16" else word
    for name, rows in operands.items():
        source, target = (total, total) if name == "C" else (word, register)
        lines.append(f"%{name}_:{rows.shape[1]} = vector.to_elements %{name} : vector<{rows.shape[1]}x{source}>")
        lines += [f"%{name}{j} = llvm.bitcast %{name}_#{j} : {source} to {target}" for j in range(rows.shape[1])]
        lists.append(f"{name}[{', '.join(f'%{name}{j}' for j in range(rows.shape[1]))}]")
    struct = f"!llvm.struct<({', '.join([total] * (m // 4))})>"
    overflow = "intOverflowBehavior = #nvvm.mma_int_overflow<wrapped>," * (ptx == "s8")
    body = f"""{" ".join(lines)}
        %D = nvvm.mma.sync {" ".join(lists)} {{layoutA = #nvvm.mma_layout<row>, layoutB = #nvvm.mma_layout<col>,
          multiplicandAPtxType = #nvvm.mma_type<{ptx}>, multiplicandBPtxType = #nvvm.mma_type<{ptx}>, {overflow}
          shape = #nvvm.shape<m = {m}, n = 8, k = {k}>}} : ({register}, {register}, {total}) -> {struct}
        %result = builtin.unrealized_conversion_cast %D : {struct} to vector<{m // 4}x{total}>"""
    if ptx == "e4m3":
        body = """%result = llvm.inline_asm "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 $0, $1, $2, $3;",
            "=f,r,r,f" %A, %B, %C : (vector<4xi32>, vector<2xi32>, vector<4xf32>) -> vector<4xf32>"""
    result = per_lane(body, "sm_89", poisoned((32, m // 4), total), 32, **operands)
    np.testing.assert_array_equal(result, held(a @ b + c, c_places, total))


TILE = "memref<512xi16, #shared>"
COPY_ROWS = f"""%at = arith.muli %t, %c8 : index
    %from = builtin.unrealized_conversion_cast %x : memref<?xi16> to !llvm.ptr<1>
    %to = builtin.unrealized_conversion_cast %tile : {TILE} to !llvm.ptr<3>
    %lane = arith.index_cast %t : index to i32
    %source = llvm.getelementptr %from[%lane] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, vector<8xi16>
    %row = llvm.getelementptr %to[%lane] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, vector<8xi16>
    %valid = memref.load %sizes[%t] : memref<?xi32>
    nvvm.cp.async.shared.global %row, %source, 16, cache = cg, %valid : !llvm.ptr<3>, !llvm.ptr<1>, i32
    nvvm.cp.async.commit.group // commit
    nvvm.cp.async.commit.group
    nvvm.cp.async.wait.group 1 // wait
    gpu.barrier
"""
EIGHT_BY_EIGHT = "eltType = #nvvm.ld_st_matrix_elt_type<b16>, shape = #nvvm.ld_st_matrix_shape<m = 8, n = 8>"


def test_cp_async_fills_with_zeros_and_needs_its_wait():
    body = f"""{COPY_ROWS} %v = vector.load %tile[%at] : {TILE}, vector<8xi16>
        vector.store %v, %out[%at] : memref<?xi16>, vector<8xi16>"""
    x, sizes, out = aligned(random((30, 8), "i16")), np.int32([16, 6, 0] * 10 + [0, 0]), poisoned((32, 8), "i16")
    options = {"attributions": f"workgroup(%tile: {TILE})", "x": x, "sizes": sizes, "out": out}
    run(body, "sm_80", **options)
    np.testing.assert_array_equal(out, np.resize(x, (32, 8)) * (np.arange(8) * 2 < sizes[:, None]))
    for tag in ("commit", "wait"):
        with faults("race", "nvvm.cp.async.shared.global .* no wait"):
            run(without(body, tag), "sm_80", **options)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("layout", ["row", "col"])
def test_ldmatrix_and_stmatrix(count, layout):
    loaded = f"!llvm.struct<({', '.join(['i32'] * count)})>" if count > 1 else "i32"
    words = [f"%w{j} = llvm.extractvalue %m[{j}] : {loaded}" for j in range(count)]
    words = " ".join(words) if count > 1 else "%w0 = llvm.bitcast %m : i32 to i32"
    registers = ", ".join(f"%w{j}" for j in range(count))
    body = f"""{COPY_ROWS}
        %m = nvvm.ldmatrix %row {{num = {count} : i32, layout = #nvvm.mma_layout<{layout}>, {EIGHT_BY_EIGHT}}}
          : (!llvm.ptr<3>) -> {loaded}
        {words}
        %v = vector.from_elements {registers} : vector<{count}xi32>
        %own = arith.muli %t, %c{count} : index
        vector.store %v, %held[%own] : memref<?xi32>, vector<{count}xi32>
        nvvm.stmatrix %row, {registers} {{layout = #nvvm.mma_layout<col>, {EIGHT_BY_EIGHT}}}
          : !llvm.ptr<3>, {", ".join(["i32"] * count)}
        %back = vector.load %tile[%at] : {TILE}, vector<8xi16>
        vector.store %back, %out[%at] : memref<?xi16>, vector<8xi16>"""
    x, registers, out = aligned(random((4, 8, 8), "i16")), poisoned((32, count), "i32"), poisoned((4, 8, 8), "i16")
    run(body, attributions=f"workgroup(%tile: {TILE})", x=x, sizes=np.full(32, 16, "i4"), held=registers, out=out)
    seen = (x if layout == "row" else x.mT)[:count]
    expected = table(32, 2 * count, lambda lane, e: seen[e // 2, lane // 4, lane % 4 * 2 + e % 2])
    np.testing.assert_array_equal(registers.view(np.int16), expected)
    np.testing.assert_array_equal(out, [*seen.mT, *x[count:]])


@pytest.mark.parametrize("wait", ["amdgpu.memory_counter_wait load(0)", "rocdl.s.waitcnt 3952", "gpu.barrier"])
@pytest.mark.parametrize(("dtype", "count"), [("f16", 4), ("i8", 8)])
def test_direct_to_lds_and_transposing_reads(wait, dtype, count):
    tile = f"memref<{128 * count}x{dtype}, #shared>"
    body = f"""%reversed = affine.apply affine_map<(t) -> ((63 - t) * {2 * count})>(%t)
        amdgpu.gather_to_lds %x[%reversed], %tile[%c0] : vector<{2 * count}x{dtype}>, memref<?x{dtype}>, {tile}
        {wait} // wait
        amdgpu.lds_barrier
        %at = arith.muli %t, %c{count} : index
        %v = amdgpu.transpose_load %tile[%at] : {tile} -> vector<{count}x{dtype}>
        vector.store %v, %out[%at] : memref<?x{dtype}>, vector<{count}x{dtype}>"""
    x, out = random((64, 2 * count), dtype), poisoned((64, count), dtype)
    run(body, "gfx950", 64, attributions=f"workgroup(%tile: {tile})", x=x, out=out)
    read, step = x[::-1].reshape(128, count), 16 // count
    expected = table(64, count, lambda lane, e: read[(lane & 48) + step * e + lane // count % step, lane % count])
    np.testing.assert_array_equal(out, expected)
    with faults("race", "gather_to_lds"):
        run(without(body, "wait"), "gfx950", 64, attributions=f"workgroup(%tile: {tile})", x=x, out=out)
