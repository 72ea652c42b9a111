"""Products of 64 x 64 matrices whose operands are register tiles, for the simulator and for a GPU."""

from rockwise import lang as rl
from rockwise.abi.description import Operand
from rockwise.lang.assumptions import usual_assumptions
from rockwise.lang.module_builder import variant
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import find_arch

SHAPE = (64, 64)


def _kernel(arch, dtype, inputs, body, b_axis=1):
    arch, sizes = find_arch(arch), tuple(map(str, SHAPE))
    result = Operand("c", "i32" if dtype == "i8" else "f32", sizes, "output")
    signature = (
        *(Operand(name, dtype, sizes, contiguous_axis=b_axis if name == "b" else 1) for name in inputs),
        result,
    )

    def trace(program):
        with program.launch("product", threads=128):
            *tiles, c = (program.operand(operand.name) for operand in signature)
            rl.store(body(*tiles), c)

    return Kernel("product", arch, signature, [variant("product", arch, usual_assumptions(signature)[0], None, trace)])


def product_from_registers(arch, dtype, sides, precision=None, k_contiguous=False):
    """`a @ b`, where the operands that `sides` names are in registers."""

    def body(a, b):
        sums = rl.accumulator(SHAPE, dtype, precision=precision)
        a, b = (rl.load(view) if side in sides else rl.load_shared(view) for side, view in (("a", a), ("b", b)))
        rl.gemm(a, b, sums)
        return sums

    return _kernel(arch, dtype, "ab", body, b_axis=int(not k_contiguous))


def chained_products(arch, dtype="f16"):
    """`(a @ b) @ d`. Each wave has whole rows, so it holds all that it needs of the first product."""

    def body(a, b, d):
        waves = {"gfx942": 2, "sm_90a": 1}.get(arch, 4), 1
        first, second = (rl.accumulator(SHAPE, dtype, waves=waves) for _ in range(2))
        rl.gemm(rl.load_shared(a), rl.load_shared(b), first)
        rl.gemm(first.astype(dtype), rl.load_shared(d), second)
        return second

    return _kernel(arch, dtype, "abd", body)
