"""Damages real IR at random, and reports each mutant that gives anything but a kernel or a Rockwise error.

    python test/unit/ir/mutator.py --seed 1 --count 2000 --keep findings/

A mutation changes characters, tokens or the structure of ops. Each mutant goes to `compile_mlir` or to `rock-opt`, in a
child process, so that an abort or a hang is a finding too.
"""

import argparse
import collections
import contextlib
import io
import os
import random
import re
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
from mlir import ir

import rockwise as rw
from rockwise.cli import optimizer, rock_opt  # noqa: F401  (Loaded here, and not in each child.)
from rockwise.compiler.compilation import assembly
from rockwise.ir.attributes import set_attributes
from rockwise.ir.context import new_context
from rockwise.ir.dialect import definitions
from rockwise.ir.source import parse_module
from rockwise.ir.structure import blocks_of, children, walk
from rockwise.ir.verify import verify_module
from rockwise.passes.pipeline import PASSES

LIT = Path(__file__).parents[2] / "lit"
PATIENCE = 20  # Seconds of processor time; a healthy compile takes about one.
NUMBERS = ["0", "1", "2", "3", "-1", "7", "33", "4096", "1000003", "2147483648", "9223372036854775807"]
ATTRIBUTES = [
    *["unit", "true", "-1", "0", "1.5", '""', '"s0"', '"\\FF"', "[]", "[[]]", "[1]", '["x"]', "{}", "@f", "f32"],
    *["array<i64>", "array<i64: 0, -1>", "array<i32: 1>", "array<f32: 1.0>", "dense<1> : vector<2xi32>"],
    *["1.0e300", "0x7FF8000000000000 : f64", "18446744073709551616 : i128", "1 : i1", "9223372036854775807"],
]
ELEMENTS = ["f16", "bf16", "f32", "f64", "i1", "i8", "i32", "i64", "index", "f8E4M3FN", "f8E8M0FNU", "i4", "ui32"]
JUNK = [
    *'(){}[]<>"\\%#!@^:,=-?*x\0\r\n\t\ufeff\u00e9\udc80',
    "//",
    "->",
    "{-#",
    "loc(",
    "\n// -----\n",
    "9" * 30,
    "[" * 500,
]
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


def _edit_characters(text, rng):
    """Cuts the text short, or drops, repeats or overwrites a piece of it."""
    start = rng.randrange(len(text) + 1)
    end = start + rng.choice([0, 1, 1, 3, 20, 400])
    piece = rng.choice(["", rng.choice(JUNK), rng.choice(JUNK), text[start:end] * rng.choice([2, 300]), None])
    return text[:start] if piece is None else text[:start] + piece + text[end:]


def _other_word(text, rng):
    """One that stands after the same character somewhere else."""
    words = list(re.finditer(r"(\W)[A-Za-z][\w.]*", text))
    old = rng.choice(words)
    return text[: old.start()] + rng.choice([x[0] for x in words if x[1] == old[1]]) + text[old.end() :]


def _on_ops(change):
    """Most of these keep the IR valid for MLIR, so they reach our own checks and passes."""

    def mutate(text, rng):
        with new_context(), ir.Location.unknown():
            module = parse_module(text, "-", ir.Context.current)
            ops = [op for function in walk(module.operation, "gpu.func") for op in walk(function)[1:]]
            name = rng.choice(sorted({op.name for op in ops}))  # Rare ops get as many turns as common ones.
            change(rng.choice([op for op in ops if op.name == name]), ops, rng)
            return module.operation.get_asm(print_generic_op_form=True)

    return mutate


def _rewire(op, ops, rng):
    position = rng.choice(range(len(op.operands)))
    earlier = [value for other in ops[: ops.index(op) + 1] for value in other.operands]
    op.operands[position] = rng.choice([value for value in earlier if value.type == op.operands[position].type])


def _move(op, ops, rng):
    position = ops.index(op)
    op.move_before(rng.choice([x for x in ops[max(position - 8, 0) : position + 30] if x not in walk(op)]))


def _repeat(op, ops, rng):
    """The copy may land inside the op itself, which nests a loop in a loop."""
    ir.InsertionPoint(rng.choice(ops[ops.index(op) :][:30])).insert(op.clone(ip=False))


def _remove(op, ops, rng):
    for result in op.results:
        result.replace_all_uses_with(rng.choice([value for value in op.operands if value.type == result.type]))
    op.erase()


def _unwrap(op, ops, rng):
    """Puts the ops of a region in front of its owner."""
    block = rng.choice(blocks_of(op))
    earlier = [value for other in ops[: ops.index(op) + 1] for value in other.operands]
    for argument in block.arguments:
        argument.replace_all_uses_with(rng.choice([value for value in earlier if value.type == argument.type]))
    for inner in children(block)[:-1]:
        inner.move_before(op)


def _swap_attribute(op, ops, rng):
    name = rng.choice([op.attributes[position].name for position in range(len(op.attributes))])
    if name == "operandSegmentSizes" or not name.islower() or rng.random() < 0.7:
        op.attributes[name] = rng.choice([other.attributes[name] for other in ops if name in other.attributes])
    else:
        del op.attributes[name]


MUTATIONS = [
    _edit_characters,
    _edit_characters,
    _other_word,
    _other_word,
    *map(_on_ops, [_rewire, _rewire, _move, _move, _repeat, _repeat, _remove, _unwrap, _swap_attribute]),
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
        with contextlib.suppress(IndexError, rw.CompileError):  # That mutation finds nothing to change in this text.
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


def library_inputs(archs):
    kernels = [rw.gemm_kernel(dtype="f16", arch=arch) for arch in archs]
    x, labels = np.empty((1, 1, 64, 32), np.float16), np.empty(64, np.int32)
    for arch in archs:
        with rw.simulate(arch):
            kernels += rw.fuse(lambda x, i: rw.softmax(x[0, 0][i])).explain(x, labels).kernels
            kernels += rw.fuse(lambda x: rw.attention(x, x, x, causal=True)).explain(x).kernels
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


def _through_compile_mlir(text):
    try:
        return "compiled" if _compile(text) else "no assembly"
    except rw.Error:
        return "refused"


def _through_rock_opt(text, flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(errors := io.StringIO()):
        (path := Path(folder, "mutant.mlir")).write_bytes(_encoded(text))
        status = rock_opt.run([str(path), *flags, "-o", str(Path(folder, "out.mlir"))])
    if "internal error" in errors.getvalue() or (status and "error: " not in errors.getvalue()):
        return repr(errors.getvalue()[:300])
    return "refused" if status else "compiled"


def _encoded(text):
    return text.encode(errors="surrogateescape")


def rock_opt_flags(rng):
    """The whole road, or any one pass, whether or not the IR is ready for it."""
    work = rng.choice([f"--lower-to={rng.choice(['target', 'llvm'])}", f"--{rng.choice(list(PASSES))}"])
    return [work, *rng.choice([[], [], ["--split-input-file"], ["--verify-diagnostics"], ["--mlir-print-debuginfo"]])]


def outcome(text, flags):
    """Gives "compiled", "refused", or what went wrong. With flags, the text goes to `rock-opt`."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            report = _through_rock_opt(text, flags) if flags else _through_compile_mlir(text)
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
    parser.add_argument("--archs", nargs="*", default=["sm_90a", "sm_80", "gfx942"], help="of library kernels")
    parser.add_argument("--keep", type=Path, help="a folder for the mutants that are findings")
    options = parser.parse_args()
    inputs, tally = lit_inputs() + library_inputs(options.archs), collections.Counter()
    for number in range(options.count):
        rng = random.Random(f"{options.seed}-{number}")
        text = rng.choice(inputs)
        for _ in range(rng.choice([1, 1, 2])):
            text = mutant(text, rng)
        flags = rock_opt_flags(rng) if number % 2 else []
        tally[result := outcome(text, flags)] += 1
        if result not in ("compiled", "refused"):
            print(f"{options.seed}-{number} {' '.join(flags)}: {result}", flush=True)
            if options.keep:
                options.keep.mkdir(exist_ok=True)
                (options.keep / f"{options.seed}-{number}.mlir").write_bytes(_encoded(text))
    print(f"{tally['compiled']} compiled, {tally['refused']} refused")
    return int(tally["compiled"] + tally["refused"] < options.count)


if __name__ == "__main__":
    sys.exit(main())
