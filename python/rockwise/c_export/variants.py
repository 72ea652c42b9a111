"""One variant as C: its binaries, and a function each for its guards, its workspaces and its launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rockwise.abi.description import Argument, Integer, Launch, Pointer, TensorMap
from rockwise.abi.saved_kernel import SavedVariant
from rockwise.base import dtypes
from rockwise.c_export.expressions import STATUS, truth_of, value_of
from rockwise.c_export.spelling import braced, byte_array, comment, string
from rockwise.runtime.context import tensor_map_enumerators


def array_names(name: str, rank: int, position: int) -> dict[str, str]:
    """The C expression for each name by which a formula reads this array."""
    members = {"address": "address", "span": "span"} | {f"stride{axis}": f"strides[{axis}]" for axis in range(rank)}
    return {f"{name}.{key}": f"call->arrays[{position}].{member}" for key, member in members.items()}


class VariantCode:
    def __init__(
        self, variant: SavedVariant, index: int, names: Mapping[str, str], operand_count: int, has_ptx: bool
    ) -> None:
        self._variant, self._index, self._names = variant, index, dict(names)
        self._launches = variant.description.launches
        self._workspaces = dict(enumerate(variant.description.workspaces, operand_count))
        for position, workspace in self._workspaces.items():
            self._names |= array_names(workspace.name, 1, position)
        self._images = {"binary": variant.binary, "ptx": variant.asm.encode() + b"\0" if has_ptx else None}

    def images(self) -> list[str]:
        return [byte_array(f"rw_{kind}_{self._index}", data) for kind, data in self._images.items() if data]

    def definitions(self) -> list[str]:
        guards = [f"{comment(x)}\nif (!{truth_of(x, self._names)}) return 0;" for x in self._variant.guards]
        workspaces = [
            f"{comment(f'{x.name}: {x.bytes}')}\nrw_add_workspace(call, {position}, {value_of(x.bytes, self._names)});"
            for position, x in self._workspaces.items()
        ]
        steps = [self._step(position, launch) for position, launch in enumerate(self._launches)]
        table = braced(
            f"static const rw_launch_shape rw_launches_{self._index}[] =", map(self._row, self._launches), ";"
        )
        return [
            comment(f"Variant {self._index}: {self._variant.name}"),
            table,
            braced(f"static int rw_accepts_{self._index}(rw_call *call)", ["(void)call;", *guards, "return 1;"]),
            braced(f"static void rw_add_workspaces_{self._index}(rw_call *call)", workspaces or ["(void)call;"]),
            braced(f"static void rw_add_steps_{self._index}(rw_call *call)", steps),
        ]

    def record(self) -> str:
        """Its `rw_variant`."""
        images = [f"rw_{kind}_{self._index}" if data else "NULL" for kind, data in self._images.items()]
        functions = [f"rw_{name}_{self._index}" for name in ("accepts", "add_workspaces", "add_steps")]
        counts = len(self._workspaces), int(any(x.zeroed for x in self._workspaces.values())), len(self._launches)
        return "{" + ", ".join([*images, *functions, *map(str, counts), f"rw_launches_{self._index}"]) + "},"

    def _row(self, launch: Launch) -> str:
        most = max(other.shared_bytes for other in self._launches if other.entry == launch.entry)
        block = ", ".join(map(str, launch.block))
        return f"{{{string(launch.entry)}, {{{block}}}, {launch.shared_bytes}, {most}, {int(launch.starts_early)}}},"

    def _step(self, position: int, launch: Launch) -> str:
        grid = ", ".join(value_of(blocks, self._names) for blocks in launch.grid)
        lines = [line for argument in launch.arguments for line in self._passing(argument)]
        heading = comment(f"{launch.entry}, on a grid of {', '.join(launch.grid)}")
        return braced(f"{heading}\nif (rw_add_step(call, {position}, {grid}))", lines)

    def _passing(self, argument: Argument) -> Iterator[str]:
        match argument:
            case Pointer(array):
                yield f"rw_pass_integer(call, 64, {self._address(argument)}); {comment(array)}"
            case Integer(formula, bits):
                yield comment(formula)
                yield f"rw_pass_integer(call, {bits}, {value_of(formula, self._names)});"
            case TensorMap():
                yield braced(comment(f"A tensor map of {argument.array}"), self._tensor_map(argument))

    def _address(self, argument: Pointer | TensorMap) -> str:
        start = self._names[f"{argument.array}.address"]
        return (
            start if argument.offset == "0" else f"rw_add({STATUS}, {start}, {value_of(argument.offset, self._names)})"
        )

    def _tensor_map(self, recipe: TensorMap) -> list[str]:
        dtype = dtypes.as_dtype(recipe.dtype)
        kind, swizzle = tensor_map_enumerators(dtype, recipe.swizzle_bytes)
        strides = [f"rw_mul({STATUS}, {dtype.bytes}, {value_of(x, self._names)})" for x in recipe.strides]
        address, rank = self._address(recipe), len(recipe.box)
        rows = ", ".join(f"{{{', '.join(map(str, row))}}}" for row in zip(*recipe.traversals, strict=True))
        return [
            f"const rw_int sizes[] = {{{', '.join(value_of(x, self._names) for x in recipe.sizes)}}};",
            f"const rw_int strides[] = {{{', '.join(strides) or 0}}};",
            f"const cuuint32_t box[] = {{{', '.join(map(str, recipe.box))}}};",
            f"const int traversals[][3] = {{{rows}}};" if rows else "const int (*traversals)[3] = NULL;",
            f"rw_pass_tensor_map(call, {kind}, {swizzle}, {address}, {rank}, sizes, strides, box, traversals);",
        ]
