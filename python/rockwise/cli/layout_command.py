"""`rockwise layout` draws a matrix instruction's fragment, a thread mapping, or a tile in LDS."""

from __future__ import annotations

import argparse
import math
import re
from typing import Any

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.cli.failures import SUCCESS
from rockwise.cli.files import write_output
from rockwise.layout import tiles
from rockwise.layout.pictures import BANK_BYTES, Picture, draw_banks, draw_owners
from rockwise.layout.transforms import LayoutError
from rockwise.targets.archs import find_arch
from rockwise.targets.matrix import instructions


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("layout", help="draw a fragment, a thread mapping or an LDS tile")
    parser.set_defaults(run=_run)
    kinds = parser.add_subparsers(dest="picture", required=True)

    fragment = kinds.add_parser("fragment", help="which lane holds each element of a matrix instruction's operand")
    fragment.add_argument("--arch", required=True)
    fragment.add_argument("--instruction", help="such as mfma_32x32x8_f16; leave it out to list the arch's")
    fragment.add_argument("--operand", choices=["a", "b", "c"], default="c", type=str.lower, help="(default: c)")
    fragment.set_defaults(draw=_draw_fragment)

    threads = kinds.add_parser("threads", help="which thread holds each element of a tile")
    _add_tile_arguments(threads)
    threads.add_argument("--threads", type=_positive, required=True, help="threads in the block")
    threads.add_argument("--vector", type=_positive, default=1, help="neighbours that a thread holds (default: 1)")
    threads.set_defaults(draw=_draw_threads)

    lds = kinds.add_parser("lds", help="where a tile's elements lie in the banks of shared memory")
    lds.add_argument("--arch", required=True)
    _add_tile_arguments(lds)
    lds.add_argument("-t", "--dtype", default="f16", help="(default: f16)")
    order = lds.add_mutually_exclusive_group()
    order.add_argument("--swizzle", type=int, choices=sorted(tiles.SWIZZLE_WIDTHS), help="XOR swizzle, in bytes")
    order.add_argument("--pack", type=_positive, help="store the contiguous axis in packs of this many elements")
    lds.add_argument("--rotate", type=_positive, metavar="STRIDE", help="start each pack's lines this much further on")
    lds.set_defaults(draw=_draw_lds)

    for kind in (fragment, threads, lds):
        kind.add_argument("--svg", metavar="FILE", help="write SVG here, or to standard output for -, and no text")


def _add_tile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=_shape, required=True, metavar="ROWSxCOLUMNS")
    parser.add_argument("--contiguous-axis", type=int, choices=[0, 1], default=1, help="(default: 1, along a row)")


def _run(args: argparse.Namespace) -> int:
    if args.picture == "fragment" and args.instruction is None and args.svg is None:
        print(*instructions(find_arch(args.arch)), sep="\n")
        return SUCCESS
    try:
        picture = args.draw(args)
    except LayoutError as error:
        raise ArgumentError(str(error)) from None
    if args.svg is None:
        write_output("-", picture.as_text())
    else:
        write_output(args.svg, picture.as_svg())
    return SUCCESS


def _draw_fragment(args: argparse.Namespace) -> Picture:
    arch = find_arch(args.arch)
    if (instruction := instructions(arch).get(str(args.instruction).lower())) is None:
        problem = f"{arch} has no instruction '{args.instruction}'" if args.instruction else "--svg needs --instruction"
        raise ArgumentError(f"{problem}; `rockwise layout fragment --arch {arch}` lists the instructions")
    fragment = getattr(instruction, args.operand)
    if fragment is None or (instruction.uses_tensor_memory and args.operand == "a"):
        where = "shared memory, which `rockwise layout lds` draws"
        raise ArgumentError(f"{instruction.name} reads {args.operand.upper()} from {where}")
    axes = {"a": "mk", "b": "nk", "c": "mn"}[args.operand]
    return draw_owners(f"Operand {args.operand.upper()} of {instruction.name} on {arch}", fragment.stack, axes)


def _draw_threads(args: argparse.Namespace) -> Picture:
    rows, columns = args.shape
    stack = tiles.spread(args.shape, args.threads, args.vector, args.contiguous_axis)
    return draw_owners(f"{rows} x {columns} tile over {args.threads} threads, in vectors of {args.vector}", stack)


def _draw_lds(args: argparse.Namespace) -> Picture:
    arch, dtype, axis = find_arch(args.arch), as_dtype(args.dtype), args.contiguous_axis
    if dtype.bits % 8:
        raise ArgumentError(f"{dtype} is narrower than a byte; draw its pairs as u8")
    if args.rotate and not args.pack:
        raise ArgumentError("--rotate needs --pack, which is 1 for a tile with no packing")
    vector = args.pack or tiles.CHUNK_BYTES // dtype.bytes
    if args.pack:
        stack = tiles.rotated(args.shape, axis, args.pack, args.rotate or 0)
        order = f"packs of {args.pack}" + (f", rotated by {args.rotate}" if args.rotate else "")
    elif args.swizzle:
        stack = tiles.swizzled(args.shape, axis, dtype.bytes, args.swizzle, arch.banks * BANK_BYTES)
        order = f"{args.swizzle}-byte swizzle"
    else:
        # With one pack to a line, the lines lie one after another.
        stack, order = tiles.rotated(args.shape, axis, args.shape[axis], 0), ("column-major", "row-major")[axis]
        vector = math.gcd(vector, args.shape[axis])
    return draw_banks(
        f"{args.shape[0]} x {args.shape[1]} {dtype} tile on {arch}: {order}",
        stack,
        contiguous_axis=axis,
        element_bytes=dtype.bytes,
        vector=vector,
        banks=arch.banks,
        colour_axis=1 - axis if args.pack else axis,  # One colour for the cells that would otherwise share banks.
    )


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"expected a positive integer of at most 9 digits, not '{text}'")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if len(sizes := text.lower().split("x")) != 2:
        raise argparse.ArgumentTypeError(f"expected rows and columns such as 16x32, not '{text}'")
    return tuple(map(_positive, sizes))
