"""`rockwise layout` as a user runs it, and the manual page that shows it."""

import argparse
import doctest
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rockwise.base.errors import ArgumentError
from rockwise.cli import layout_command
from rockwise.layout.pictures import Cell, Picture

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs" / "transform-maps.md"


@pytest.fixture
def layout(capsys):
    def run(command):
        parser = argparse.ArgumentParser()
        layout_command.add_parser(parser.add_subparsers())
        args = parser.parse_args(["layout", *command.split()])
        assert args.run(args) == 0
        return capsys.readouterr().out

    return run


def cells(text):
    return [line.partition("|")[2].split() for line in text.splitlines() if "|" in line][1:]


def svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_a_fragment(layout):
    drawn = cells(layout("fragment --arch gfx942 --instruction mfma_32x32x8_f16 --operand c"))
    assert drawn == [[f"{i // 4 % 2 * 32 + j}:{i // 8 * 4 + i % 4}" for j in range(32)] for i in range(32)]


def test_a_fragment_that_lanes_hold_twice(layout):
    text = layout("fragment --arch gfx1100 --instruction wmma_16x16x16_f16 --operand b")
    assert "held up to 2 times" in text and "n\\k" in text
    assert cells(text) == [[f"{n}:{k}" for k in range(16)] for n in range(16)]


def test_the_instructions_are_listed(layout):
    assert "mma_16x8x16_f16" in layout("fragment --arch sm80").split()


def test_a_thread_mapping(layout):
    text = layout("threads --shape 2x4 --threads 6 --vector 2")
    assert cells(text) == [["0:0", "0:1", "1:0", "1:1"], ["2:0", "2:1", "3:0", "3:1"]]
    assert "Nothing is held by 2 of the 6 threads" in text
    text = layout("threads --shape 4x2 --threads 2 --vector 2 --contiguous-axis 0")
    assert cells(text) == [["0:0", "0:2"], ["0:1", "0:3"], ["1:0", "1:2"], ["1:1", "1:3"]]


def test_a_swizzle(layout):
    drawn = cells(layout("lds --arch sm_90a --shape 8x64 --swizzle 128"))
    assert drawn == [[f"{row},{8 * (chunk ^ row)}" for chunk in range(8)] for row in range(8)]


def test_a_rotation(layout):
    drawn = cells(layout("lds --arch gfx942 --shape 8x16 -t f32 --pack 4 --rotate 1"))
    assert drawn == [[f"{(place - pack) % 8},{4 * pack}" for place in range(8)] for pack in range(4)]


@pytest.mark.parametrize(
    ("flags", "down", "along"),
    [
        ("--arch sm_80 --shape 16x64", "8-way", "no"),
        ("--arch sm_80 --shape 16x72", "no", "no"),
        ("--arch sm_80 --shape 64x16 --contiguous-axis 0", "no", "8-way"),
        ("--arch sm_80 --shape 16x64 --swizzle 128", "no", "no"),
        ("--arch gfx950 --shape 16x128", "16-way", "no"),
        ("--arch gfx950 --shape 16x64 --swizzle 128", "no", "no"),
        ("--arch gfx942 --shape 32x32 -t f32 --pack 1", "no", "32-way"),
        ("--arch gfx942 --shape 32x32 -t f32 --pack 1 --rotate 1", "no", "no"),
    ],
)
def test_bank_conflicts(layout, flags, down, along):
    assert f"down a column: {down} conflicts. Along a row: {along} conflicts." in layout(f"lds {flags}")


def test_the_svg_has_the_cells_of_the_text(layout):
    command = "fragment --arch sm_80 --instruction mma_16x8x16_f16 --operand a"
    assert svg_texts(layout(f"{command} --svg -"))[-256:] == [cell for row in cells(layout(command)) for cell in row]


def test_every_text_in_an_svg_is_escaped():
    texts = [f"<{part}> & \"'" for part in ("title", "note", "corner", "row", "column", "cell")]
    title, note, corner, row, column, cell = texts
    assert svg_texts(Picture(title, [note], corner, [row], [column], [[Cell(cell, 0)]]).as_svg()) == texts


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fragment --arch gfx9 --instruction x", "unknown arch 'gfx9'"),
        ("fragment --arch sm_80 --instruction mfma_32x32x8_f16", "sm_80 has no instruction 'mfma_32x32x8_f16'"),
        ("fragment --arch sm_80 --svg -", "--svg needs --instruction"),
        ("fragment --arch sm_90a --instruction wgmma_64x8x16_f16 --operand b", "reads B from shared memory"),
        ("threads --shape 100000x100000 --threads 64", "too many to draw"),
        ("threads --shape 4x6 --threads 4 --vector 4", "6 elements does not split into vectors of 4"),
        ("threads --shape 4x4 --threads 4 --svg .", "cannot write ."),
        ("lds --arch sm_80 --shape 8x48 --swizzle 128", "no multiple of 128 bytes"),
        ("lds --arch sm_80 --shape 8x48 --pack 3", "vectors of 6 bytes do not divide"),
        ("lds --arch sm_80 --shape 8x64 --rotate 1", "--rotate needs --pack"),
        ("lds --arch sm_80 --shape 8x64 -t e2m1", "narrower than a byte"),
        ("lds --arch sm_80 --shape 8x64 -t f17", "unknown dtype 'f17'"),
    ],
)
def test_a_request_that_cannot_be_drawn(layout, command, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        layout(command)


@pytest.mark.parametrize(("shape", "message"), [("16", "such as 16x32"), ("0x4", "positive"), ("4xn", "positive")])
def test_a_bad_shape_is_bad_usage(layout, capsys, shape, message):
    with pytest.raises(SystemExit, match="2"):
        layout(f"threads --threads 4 --shape {shape}")
    assert message in capsys.readouterr().err


def test_the_examples_of_the_manual_page():
    failed, attempted = doctest.testfile(str(PAGE), module_relative=False)
    assert attempted and not failed


def test_the_pictures_of_the_manual_page_are_up_to_date(tmp_path):
    tool = runpy.run_path(str(ROOT / "tools" / "draw_doc_pictures.py"))
    tool["draw_all"](tmp_path)
    shown = re.findall(r"rockwise layout (.*)\n```\n\n!\[.*\]\(images/(.*)\)", PAGE.read_text())
    assert {name: command for command, name in shown} == tool["PICTURES"]
    for name in tool["PICTURES"]:
        committed = (PAGE.parent / "images" / name).read_text()
        assert committed == (tmp_path / name).read_text(), "run tools/draw_doc_pictures.py"
