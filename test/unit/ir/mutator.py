"""Damages real IR at random, and reports each mutant that gives anything but a kernel or a Rockwise error.

    python test/unit/ir/mutator.py --seed 1 --count 2000 --keep findings/

Each mutant is compiled in a child process, so that an abort or a hang is a finding too.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import signal
import sys
import traceback
from pathlib import Path

import rockwise as rw
from rockwise.compiler import assembly
from rockwise.ir.attributes import set_attributes
from rockwise.ir.context import new_context
from rockwise.ir.dialect import definitions
from rockwise.ir.source import parse_module
from rockwise.ir.verify import verify_module

LIT = Path(__file__).parents[2] / "lit"
PATIENCE = 20  # Seconds of processor time; a healthy compile takes about one.
NUMBERS = ["0", "1", "2", "3", "-1", "7", "33", "4096", "1000003", "2147483648", "9223372036854775807"]
ATTRIBUTES = [
    *["unit", "true", "-1", "0", "1.5", '""', '"s0"', '"\\FF"', "[]", "[[]]", "[1]", '["x"]', "{}", "@f", "f32"],
    *["array<i64>", "array<i64: 0, -1>", "array<i32: 1>", "array<f32: 1.0>", "dense<1> : vector<2xi32>"],
    *["1.0e300", "0x7FF8000000000000 : f64", "18446744073709551616 : i128", "1 : i1", "9223372036854775807"],
]
ELEMENTS = ["f16", "bf16", "f32", "f64", "i1", "i8", "i32", "i64", "index", "f8E4M3FN", "f8E8M0FNU", "i4", "ui32"]
OPTIONS = sorted({name for op in definitions().values() for name in op.defaults})
_NUMBER = r"(?<![\w%#.])\d+(?![\d.])"
_ELEMENT = r"(?:(?<=x)|(?<=: ))(?:f16|f32|i32)\b"
_VALUE = r'(?<=\w = )(?:"[^"]*"|array<[^>]*>|\[[^][]*\]|-?\d[\w.+-]*(?: : \w+)?)(?=[,}])'


def _replace_one(pattern, choices):
    def mutate(text, rng):
        match = rng.choice(list(re.finditer(pattern, text)))
        return text[: match.start()] + rng.choice(choices) + text[match.end() :]

    return mutate


def _replace_all(pattern, choices):
    """The same change everywhere keeps the types in step, and so gets past the parser."""

    def mutate(text, rng):
        old, new = rng.choice(re.findall(pattern, text)), rng.choice(choices)
        return re.sub(pattern, lambda match: new if match[0] == old else match[0], text)

    return mutate


def _other_operand(text, rng):
    match = rng.choice(list(re.finditer(r"%\w+(?=[,)\]]| :| to | step )", text)))
    earlier = re.findall(r"%\w+", text[: match.start()])[-30:]
    return text[: match.start()] + rng.choice(earlier) + text[match.end() :]


def _add_option(text, rng):
    match = rng.choice(list(re.finditer(r'"rock\.(\w+)"\([^)]*\) (\{|:)', text)))
    option = f"{rng.choice([*definitions()[f'rock.{match[1]}'].defaults] or OPTIONS)} = {rng.choice(ATTRIBUTES)}"
    return text[: match.start(2)] + (f"{{{option}, " if match[2] == "{" else f"{{{option}}} :") + text[match.end() :]


def _edit_lines(text, rng):
    """Drops, repeats or moves a line, or puts it in a loop or a branch."""
    lines = text.split("\n")
    whole = [n for n, line in enumerate(lines) if line.startswith("    ") and line.count("{") == line.count("}")]
    position = rng.choice([n for n in whole if not lines[n].lstrip().startswith("%")] * 3 + whole)
    line = lines.pop(position)
    match rng.randrange(4):
        case 1:
            lines[position:position] = [line, line]
        case 2:
            lines.insert(rng.randrange(len(lines)), line)
        case 3:
            head = rng.choice(["affine.for %_ = 0 to 0", "affine.for %_ = 0 to 1000000000", "affine.for %_ = 0 to 2"])
            lines.insert(position, f"{head} {{ {line} }}")
    return "\n".join(lines)


def _empty_region(text, rng):
    head = rng.choice(list(re.finditer(r"^( +)\S.*\{\n", text, re.MULTILINE)))
    rest = re.sub(rf"\A(?:{head[1]}[ ^].*\n)*", rng.choice(["", "gpu.yield\n"]), text[head.end() :])
    return text[: head.end()] + rest


MUTATIONS = [
    _replace_one(_NUMBER, NUMBERS),
    _replace_one(r"(?<=[ {])\d+(?=[,})])", ["s0", "s7", "?", "-s0", "s0 * s0", "1 // s0"]),
    _replace_one(_VALUE, ATTRIBUTES),
    _replace_one(r"(?<=arith.constant )\d+", NUMBERS),
    _replace_one(r'(?<=rock.arch = ")\w+', rw.archs()),
    _replace_one(r'(?<=")rock\.\w+(?="\()', list(definitions())),
    _replace_one(r"(?<=attributes \{)(?=rock.arch)", [f'rock.stage = "{x}", ' for x in ("loops", "target")]),
    _replace_one(r'rock.stage = "\w+"', [f'rock.stage = "{x}"' for x in ("blockwise", "loops", "target")]),
    _replace_one(r"\bgpu\.(?=func|module)| kernel\b", ["func.", "builtin.", ""]),
    _replace_all(_NUMBER, NUMBERS),
    _replace_all(_ELEMENT, ELEMENTS),
    _replace_all(r"(?<=address_space<)\w+", ["global", "workgroup", "private"]),
    _other_operand,
    _add_option,
    _edit_lines,
    _edit_lines,
    _empty_region,
]


def mutant(text, rng):
    while True:
        with contextlib.suppress(IndexError):  # The text has nothing for that mutation to change.
            return rng.choice(MUTATIONS)(text, rng)


def lit_inputs():
    paths = sorted(path for folder in ("dialect", "passes", "transforms") for path in (LIT / folder).glob("*.mlir"))
    parts = [part for path in paths for part in path.read_text().split("// -----\n")]
    return [_filled(re.sub(r"(?m)^ *//.*\n", "", part)) for part in parts if "rock.arch" in part]


def _filled(text):
    """A test of one pass need not write the registers that it reads, but the later passes insist."""

    def fill(alloc):
        buffer, type_, element = alloc.groups()
        one = f"{buffer}_one = arith.constant {'1.0' if 'f' in element else '1'} : {element}"
        return f'{alloc[0]}\n      {one}\n      "rock.fill"({buffer}, {buffer}_one) : ({type_}, {element}) -> ()'

    return re.sub(r'(%[a-z]\w*) = "rock.alloc"\(\) : \(\) -> (memref<\d+x(\w+), #reg>)', fill, text)


def gemm_inputs(archs):
    kernels = [rw.gemm_kernel(dtype="f16", arch=arch) for arch in archs]
    return [kernel.ir(stage) for kernel in kernels for stage in ("blockwise", "threadwise", "loops", "target")]


def _compile(text):
    """As `compile_mlir` does if the IR says how to launch it, and otherwise as `rock-opt --lower-to=asm`."""
    if "rock.grid" in text or "known_grid_size" in text:
        return rw.compile_mlir(text).asm
    module = parse_module(text, "mutant.mlir", new_context())
    verify_module(module)
    with module.context:
        set_attributes(module.operation, {"rock.signature": []})  # So the backend takes arguments of any type.
    return assembly(module)


def outcome(text):
    """Gives "compiled", "refused", or what went wrong."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            report = "compiled" if _compile(text) else "no assembly"
        except rw.Error:
            report = "refused"
        except BaseException as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            report = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:150]!r}"
        os.write(writer, report.encode(errors="replace"))
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        report = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return report or ("hang" if status == -signal.SIGPROF else f"dead process, status {status}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--gemm", nargs="*", default=["sm_90a", "sm_80", "gfx942"], help="the archs of GEMM inputs")
    parser.add_argument("--keep", type=Path, help="a folder for the mutants that are findings")
    options = parser.parse_args()
    inputs, tally = lit_inputs() + gemm_inputs(options.gemm), collections.Counter()
    for number in range(options.count):
        rng = random.Random(f"{options.seed}-{number}")
        text = mutant(rng.choice(inputs), rng)
        tally[result := outcome(text)] += 1
        if result not in ("compiled", "refused"):
            print(f"{options.seed}-{number}: {result}", flush=True)
            if options.keep:
                options.keep.mkdir(exist_ok=True)
                (options.keep / f"{options.seed}-{number}.mlir").write_text(text)
    print(f"{tally['compiled']} compiled, {tally['refused']} refused")
    return int(tally["compiled"] + tally["refused"] < options.count)


if __name__ == "__main__":
    sys.exit(main())
