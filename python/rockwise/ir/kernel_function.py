"""A `gpu.func` with what the host must know to launch it.

Each argument says what it means, in a `rock.argument` dictionary with one of these keys:

    array       the name of an operand or workspace, with the `alignment` of its first element in bytes; it may
                start at an `offset` in bytes, and have a `role` of its own in this launch; with `max_bytes`,
                all its elements lie within so many bytes from the first on
    value       a formula that the host evaluates, with its `min`, `max` and `divisor` where they are known
    tensor_map  the recipe for a TMA descriptor
"""

from __future__ import annotations

import math
import sys
from typing import Any

from mlir import ir

from rockwise.ir.attributes import from_attribute, get_attribute, set_attributes, to_attribute
from rockwise.ir.structure import blocks_of, body_of, children, enclosing, fail, insertion_op, is_used, walk
from rockwise.targets.archs import Arch, find_arch

MEANING = "rock.argument"


class KernelFunction:
    def __init__(self, op: ir.Operation) -> None:
        self.op = op.operation

    @classmethod
    def around(cls, op: ir.Operation) -> KernelFunction:
        if (function := enclosing(op, "gpu.func")) is None:
            fail(op, "must be inside a gpu.func")
        return cls(function)

    @classmethod
    def current(cls) -> KernelFunction:
        """The one that holds the insertion point."""
        return cls.around(insertion_op())

    @classmethod
    def all_in(cls, module: ir.Operation) -> list[KernelFunction]:
        """Every pass asks, so this does not walk the kernels' own ops."""
        found, pending = [], [module.operation]
        while pending:
            if (op := pending.pop()).name == "gpu.func":
                found.append(cls(op))
            else:
                pending += reversed([inner for block in blocks_of(op) for inner in children(block)])
        return found

    @property
    def name(self) -> str:
        return get_attribute(self.op, "sym_name")

    @property
    def body(self) -> ir.Block:
        return body_of(self.op)

    @property
    def module(self) -> ir.Operation:
        return enclosing(self.op, "builtin.module")

    @property
    def arch(self) -> Arch:
        if (name := get_attribute(self.module, "rock.arch")) is None:
            fail(self.op, "has no arch: give the module a 'rock.arch' attribute, or name one when compiling")
        return find_arch(name).with_shared_bytes(get_attribute(self.module, "rock.max_shared_bytes", sys.maxsize))

    @property
    def index_bits(self) -> int:
        return get_attribute(self.module, "rock.index_bits", 64)

    @property
    def block(self) -> tuple[int, int, int]:
        if (size := get_attribute(self.op, "known_block_size")) is None:
            fail(self.op, "needs a 'known_block_size'")
        return size

    @property
    def threads(self) -> int:
        """The threads that blockwise ops run on: all but a producer warpgroup."""
        return get_attribute(self.op, "rock.threads") or math.prod(self.block)

    @property
    def cluster(self) -> int:
        return get_attribute(self.op, "rock.cluster", 1)

    @property
    def occupancy(self) -> int:
        """How many blocks must fit on one multiprocessor."""
        return get_attribute(self.op, "rock.occupancy", 1)

    @property
    def starts_early(self) -> bool:
        """Whether it waits for the launch ahead of it by itself."""
        return bool(walk(self.op, "rock.await_launch", "nvvm.griddepcontrol"))

    def meaning(self, position: int) -> dict[str, Any]:
        if "arg_attrs" not in self.op.attributes or position >= len(self.op.attributes["arg_attrs"]):
            return {}
        attributes = self.op.attributes["arg_attrs"][position]
        return from_attribute(attributes[MEANING]) if MEANING in attributes else {}

    def meanings(self) -> list[dict[str, Any]]:
        return [self.meaning(position) for position in range(len(self.parameters))]

    def argument(self, type_: ir.Type, **meaning: Any) -> ir.Value:
        """The argument with this meaning, which is added if it is new."""
        attributes = [*self._argument_attributes(), to_attribute({MEANING: meaning})]
        if (position := attributes.index(attributes[-1])) == len(attributes) - 1:
            self.body.add_argument(type_, self.op.location)
            self.set_argument_attributes(attributes)
        return self.body.arguments[position]

    def remove_unused_arguments(self) -> None:
        attributes = self._argument_attributes()
        for position in reversed(range(len(attributes))):
            if MEANING in attributes[position] and not is_used(self.body.arguments[position]):
                self.body.erase_argument(position)
                del attributes[position]
        self.set_argument_attributes(attributes)

    def set_argument_attributes(self, attributes: list[ir.Attribute]) -> None:
        """Also brings the function's type up to date with its block."""
        types = self.body.arguments.types[: len(attributes)]
        function_type = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        set_attributes(self.op, {"function_type": function_type, "arg_attrs": ir.ArrayAttr.get(attributes)})

    @property
    def parameters(self) -> list[ir.Value]:
        """The block's arguments, without workgroup and private attributions."""
        return list(self.body.arguments)[: len(self.op.attributes["function_type"].value.inputs)]

    def _argument_attributes(self) -> list[ir.Attribute]:
        if "arg_attrs" in self.op.attributes:
            return list(self.op.attributes["arg_attrs"])
        return [ir.DictAttr.get({})] * len(self.parameters)
