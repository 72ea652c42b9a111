"""Redraws the pictures of docs/transform-maps.md: python tools/draw_doc_pictures.py [folder]"""

import argparse
import sys
from pathlib import Path

from rockwise.cli import layout_command

PICTURES = {
    "fragment.svg": "fragment --arch gfx942 --instruction mfma_16x16x16_f16 --operand c",
    "threads.svg": "threads --shape 12x16 --threads 32 --vector 4",
    "swizzle.svg": "lds --arch sm_90a --shape 8x64 --dtype f16 --swizzle 128",
}


def draw_all(folder: Path) -> None:
    parser = argparse.ArgumentParser()
    layout_command.add_parser(parser.add_subparsers())
    for name, command in PICTURES.items():
        args = parser.parse_args(["layout", *command.split(), "--svg", str(folder / name)])
        args.run(args)


if __name__ == "__main__":
    draw_all(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs" / "images")
