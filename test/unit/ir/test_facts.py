"""Facts about indices must hold for every value that the indices can take."""

import re

import pytest
from mlir import ir

import rockwise as rw
from rockwise import lang as rl
from rockwise.ir.context import new_context
from rockwise.ir.facts import facts_of
from rockwise.ir.structure import walk


def test_a_quotient_by_a_value_that_only_its_range_fixes():
    text = """gpu.module @kernels {
      gpu.func @f(%x: index {rock.argument = {min = 0, divisor = 8}}, %y: index {rock.argument = {min = 4}}) kernel {
        %c4 = arith.constant 4 : index
        %four = arith.minsi %y, %c4 : index
        %quotient = arith.divui %x, %four : index
        gpu.return
      }
    }"""
    with new_context():
        module = ir.Module.parse(text)
        assert facts_of(walk(module.operation, "arith.divui")[0].results[0]).divisor == 2


@pytest.mark.parametrize(("first_row", "pace", "is_promised"), [(0, 1, True), (-100, 1, False), (-100, 0, False)])
def test_no_overflow_is_promised_of_a_tile_that_starts_ahead_of_its_array(first_row, pace, is_promised):
    """With a stride of 2^25, the term for 64 rows overflows 32 bits, though row -64 + 64 is valid."""

    @rw.kernel(threads=64, arch="sm_80")
    def kernel(x: rl.Input("f32", "m", "n"), steps: int, y: rl.Output("f32", 128, 4)):
        for step in rl.loop(steps):
            rl.store(rl.load(x.tile((step + first_row if pace else first_row, 0), (128, 4))), y)

    for variant in kernel.variants:
        text = variant.ir("target")
        stride = re.search(r'(%\w+): index \{[^}]*"x\.stride0"', text)
        products = [line for line in text.splitlines() if re.search(rf"arith\.muli.*{stride[1]}\b", line)]
        assert {"nsw" in line for line in products} == {is_promised}
