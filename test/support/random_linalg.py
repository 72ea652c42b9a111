"""Seeded random functions of linalg on tensors, with their arguments.

A result must have the bits of upstream's, unless it follows a sum of floats or an approximate function. Such a value
has a tolerance, and goes only into ops that keep its error small.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace

import numpy as np

from support.upstream_linalg import NUMPY_TYPES, run_upstream

FLOATS = ("f32", "f32", "f32", "f16", "bf16", "f64")
INTEGERS = ("i32", "i32", "i8", "i16", "i64")
SIZES = (1, 2, 3, 4, 4, 5, 8, 8, 16, 19)
TOLERANCES = {"f64": 1e-11, "f32": 1e-4, "f16": 2e-2, "bf16": 1e-1}
FLOAT_PREDICATES = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
INTEGER_PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge"
CONTRACTIONS = {
    "matmul": "mk kn mn",
    "batch_matmul": "bmk bkn bmn",
    "batch_reduce_matmul": "bmk bkn mn",
    "matvec": "mk k m",
    "vecmat": "k kn n",
    "dot": "k k ",
    "batch_matvec": "bmk bk bm",
    "batch_vecmat": "bk bkn bn",
}
LOOPS_OF_MATMULS = {"matmul": "mnk", "batch_matmul": "bmnk", "batch_reduce_matmul": "bmnk"}


def is_float(element):
    return element in FLOATS


def bits_of(element):
    return int(element.lstrip("ibf"))


@dataclass(frozen=True)
class Value:
    name: str
    element: str
    shape: tuple | None = None  # None for a scalar.
    dynamic: tuple = ()
    tolerance: float = 0.0

    @property
    def type(self):
        if self.shape is None:
            return self.element
        sizes = ["?" if flag else str(size) for size, flag in zip(self.shape, self.dynamic, strict=True)]
        return f"tensor<{'x'.join([*sizes, self.element])}>"


@dataclass(frozen=True)
class Case:
    text: str
    arguments: list
    tolerances: list

    def check(self, results):
        results = results if isinstance(results, tuple | list) else [results]
        wanted = run_upstream(self.text, *self.arguments)
        for number, (got, want, tolerance) in enumerate(zip(results, wanted, self.tolerances, strict=True)):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), f"result {number} of\n{self.text}"
            if got.dtype.kind not in "ib":
                got, want = got.astype(float), want.astype(float)
            if tolerance:
                slack = tolerance * np.abs(want[np.isfinite(want)]).max(initial=1)
                np.testing.assert_allclose(got, want, 0, slack, err_msg=f"result {number} of\n{self.text}")
            else:
                np.testing.assert_array_equal(got, want, f"result {number} of\n{self.text}")


def draw(seed):
    """Odd seeds have dynamic sizes."""
    return _Function(seed, is_dynamic=seed % 2).case()


def _listed(values):
    return f"{', '.join(x.name for x in values)} : {', '.join(x.type for x in values)}"


def _map(loops, indices):
    return f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>"


def _after(element, *values, is_exact=True):
    """The tolerance of what is computed from these values, and rounded to the element type."""
    inherited = max((x.tolerance for x in values), default=0)
    return max(inherited, TOLERANCES[element]) if is_float(element) and (inherited or not is_exact) else inherited


class _Function:
    def __init__(self, seed, is_dynamic):
        self.random, self.rng, self.is_dynamic = random.Random(seed), np.random.default_rng(seed), is_dynamic
        self.has_specials = self.chance(0.3)
        self.lines, self.parameters, self.arguments, self.unused, self.pool = [], [], [], [], []
        self.names = (f"%v{number}" for number in itertools.count())

    def case(self):
        steps = [self.parallel, self.reduction, self.contraction, self.contraction, self.named, self.named]
        steps += [self.selection, self.movement, self.reshape, self.slice, self.join]
        for _ in range(self.random.randint(2, 4)):
            self.choice(steps)()
        results = self.unused
        parameters = ", ".join(f"{x.name}: {x.type}" for x in self.parameters)
        head = f"func.func @main({parameters}) -> ({', '.join(x.type for x in results)}) {{"
        text = "\n  ".join([head, *self.lines, f"return {_listed(results)}"]) + "\n}\n"
        return Case(text, self.arguments, [x.tolerance for x in results])

    def chance(self, probability):
        return self.random.random() < probability

    def choice(self, items):
        return self.random.choice(items.split() if isinstance(items, str) else items)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def emit(self, text, like, **changes):
        value = replace(like, name=next(self.names), **changes)
        self.lines.append(f"{value.name} = {text}")
        return value

    def keep(self, *values):
        self.pool += values
        self.unused += values

    # Operands.

    def data(self, shape, element):
        if not is_float(element):
            limit = self.choice([4, 100, 2 ** (bits_of(element) - 1)])
            return self.rng.integers(-limit, limit, shape, NUMPY_TYPES[element])
        values = self.rng.standard_normal(shape)
        values = np.round(values * 2) if self.chance(0.3) else values  # With ties.
        if self.has_specials:
            specials = self.rng.choice([math.nan, math.nan, math.inf, -math.inf, -0.0], shape)
            values = np.where(self.rng.random(shape) < 0.1, specials, values)
        return np.asarray(values).astype(NUMPY_TYPES[element])

    def argument(self, shape, element):
        dynamic = tuple(self.is_dynamic and self.chance(0.6) for _ in shape or ())
        self.parameters.append(Value(next(self.names), element, shape, dynamic))
        array = np.asarray(self.data(shape or (), element))
        self.arguments.append(array.item() if shape is None else array)
        return self.parameters[-1]

    def used(self, value):
        self.unused = [x for x in self.unused if x is not value]
        return value

    def any_element(self):
        return self.choice(FLOATS if self.chance(0.6) else INTEGERS)

    def source(self, elements=None, ranks=(1, 2, 3), *, is_exact=False):
        """Usually the result of an earlier op."""
        found = [x for x in self.pool if len(x.shape) in ranks and x.element in (elements or [x.element])]
        if (found := [x for x in found if not (is_exact and x.tolerance)]) and self.chance(0.85):
            return self.used(found[-1])
        shape = tuple(self.choice(SIZES) for _ in range(self.choice(ranks)))
        return self.argument(shape, self.choice(elements) if elements else self.any_element())

    def operand(self, shape, element):
        shape = tuple(shape)
        if found := [x for x in self.pool if (x.shape, x.element, x.tolerance) == (shape, element, 0)]:
            return self.used(self.choice(found))
        if math.prod(shape) < 300 and self.chance(0.15):
            return self.constant(shape, element)
        return self.argument(shape, element)

    def constant(self, shape, element):
        like = Value("", element, shape, (False,) * len(shape))
        array = np.asarray(self.data(shape if self.chance(0.7) else (), element))
        words = (array.view(f"u{array.itemsize}") if is_float(element) else array.astype(np.int64)).astype(object)
        spelt = np.vectorize(hex if is_float(element) else str, otypes=[object])(words).tolist()
        return self.emit(f"arith.constant dense<{str(spelt).replace(chr(39), '')}> : {like.type}", like)

    def number(self, value, element):
        text = f"{float(value):e}" if is_float(element) else int(value)
        return self.emit(f"arith.constant {text} : {element}", Value("", element))

    def scalar(self, element):
        return self.argument(None, element) if self.chance(0.5) else self.number(self.random.randint(0, 1), element)

    def size(self, value, axis):
        """As text: a number, or the name of an index."""
        if not value.dynamic[axis]:
            return str(value.shape[axis])
        position = self.number(axis, "index")
        return self.emit(f"tensor.dim {value.name}, {position.name} : {value.type}", position).name

    def index(self, op, left, right):
        names = [x if str(x).startswith("%") else self.number(x, "index").name for x in (left, right)]
        return self.emit(f"arith.{op} {', '.join(names)} : index", Value("", "index")).name

    def empty(self, axes, element):
        """Each axis has the size of a (value, axis) pair, or with None is 1."""
        sizes = [self.size(*pair) if pair else "1" for pair in axes]
        shape = tuple(pair[0].shape[pair[1]] if pair else 1 for pair in axes)
        like = Value("", element, shape, tuple(x.startswith("%") for x in sizes))
        return self.emit(f"tensor.empty({', '.join(x for x in sizes if x.startswith('%'))}) : {like.type}", like)

    def empty_like(self, value, element=None):
        return self.empty([(value, axis) for axis in range(len(value.shape))], element or value.element)

    def init(self, axes, element):
        empty = self.empty(axes, element)
        if self.chance(0.4):
            return self.operand(empty.shape, element)
        fill = self.scalar(element)
        return self.emit(f"linalg.fill ins({_listed([fill])}) outs({_listed([empty])}) -> {empty.type}", empty)

    # Arithmetic, on scalars or on whole tensors of one type.

    def op(self, name, *operands, is_exact=True):
        first = operands[0]
        text = f"{name} {', '.join(x.name for x in operands)} : {first.type}"
        return self.emit(text, first, tolerance=_after(first.element, *operands, is_exact=is_exact))

    def convert(self, name, x, element):
        result = replace(x, element=element, tolerance=_after(element, x))
        return self.emit(f"arith.{name} {x.name} : {x.type} to {result.type}", result)

    def clamped(self, x, low, high):
        x = self.op("arith.maxnumf", x, self.number(low, x.element))
        return self.op("arith.minnumf", x, self.number(high, x.element))

    def cast(self, x, element):
        """An inexact value can become only a float."""
        sign = self.choice("s u")
        if x.element == element:
            return x
        if x.element == "index":
            return self.cast(self.convert(self.choice("index_cast index_castui"), x, "i32"), element)
        if is_float(x.element) and is_float(element):
            if "f32" not in (x.element, element):
                return self.cast(self.cast(x, "f32"), element)
            return self.convert("extf" if bits_of(element) > bits_of(x.element) else "truncf", x, element)
        if is_float(element):
            if bits_of(element) == 16 or self.chance(0.8):  # Most stay small, as the other floats are.
                return self.cast(
                    self.convert(f"{sign}itofp", x if x.element == "i1" else self.cast(x, "i8"), "f32"), element
                )
            return self.convert(f"{sign}itofp", x, element)
        if is_float(x.element):
            if element == "i1":
                return self.comparison(x, self.number(0, x.element))
            return self.convert(f"fpto{sign}i", self.clamped(x, *((-100, 100) if sign == "s" else (0, 250))), element)
        return self.convert(f"ext{sign}i" if bits_of(element) > bits_of(x.element) else "trunci", x, element)

    def comparison(self, a, b, predicate=None):
        name, predicates = ("cmpf", FLOAT_PREDICATES) if is_float(a.element) else ("cmpi", INTEGER_PREDICATES)
        text = f"arith.{name} {predicate or self.choice(predicates)}, {a.name}, {b.name} : {a.type}"
        return self.emit(text, a, element="i1")

    def select(self, flag, a, b):
        return self.emit(
            f"arith.select {flag.name}, {a.name}, {b.name} : {a.type}", a, tolerance=_after(a.element, a, b)
        )

    def combination(self, a, b):
        element = a.element
        if not (a.tolerance or b.tolerance) and self.chance(0.2):
            return self.select(self.comparison(a, b), *self.shuffled([a, self.combination(a, b)]))
        if is_float(element):
            return self.of_floats(a, b)
        if element == "i1":
            return self.op("arith." + self.choice("andi ori xori addi subi muli maxsi minsi maxui minui"), a, b)
        match self.choice("plain plain division shift count"):
            case "division":  # By neither 0 nor -1.
                b = self.op("arith.ori", self.op("arith.andi", b, self.number(-2, element)), self.number(2, element))
                return self.op("arith." + self.choice("divsi divui remsi remui floordivsi ceildivsi ceildivui"), a, b)
            case "shift":
                b = self.op("arith.andi", b, self.number(bits_of(element) - 1, element))
                return self.op("arith." + self.choice("shli shrsi shrui"), a, b)
            case "count":
                return self.op("arith.addi", a, self.op("math." + self.choice("absi ctpop ctlz cttz"), b))
        return self.op("arith." + self.choice("addi subi muli andi ori xori maxsi minsi maxui minui"), a, b)

    def of_floats(self, a, b):
        match self.choice("plain plain approximate" if a.tolerance or b.tolerance else "plain approximate step ratio"):
            case "step":
                b = self.op(
                    self.choice("arith.negf math.absf math.floor math.ceil math.trunc math.round math.roundeven"), b
                )
            case "ratio":
                b = self.op("math.sqrt", self.op("arith.addf", self.op("math.absf", b), self.number(1, b.element)))
                return self.op(self.choice("arith.divf arith.remf"), a, b)
            case "approximate" if not b.tolerance:
                name = self.choice(
                    "exp exp2 expm1 log log2 log10 log1p rsqrt cbrt sin cos tan tanh sinh cosh asin acos atan erf erfc"
                )
                b = self.op(f"math.{name}", self.clamped(b, 0.125, 0.875), is_exact=False)
        names = "addf subf maximumf minimumf maxnumf minnumf" + " mulf" * (not (a.tolerance or b.tolerance))
        return self.op("arith." + self.choice(names), a, b)

    def expression(self, values, element):
        """It uses all of the values."""
        is_exact = not any(x.tolerance for x in values)
        working = self.choice([self.any_element(), "i1"]) if is_exact and self.chance(0.3) else element
        first, *others = [self.cast(x, working) for x in self.shuffled(values)]
        for other in others or [self.cast(self.scalar(element), working)]:
            first = self.combination(first, other)
        return self.cast(first, element)

    # The ops of linalg.

    def region(self, operands, body, extra=()):
        """Gives the block's arguments, its lines, and what it yields."""
        outer, self.lines = self.lines, []
        arguments = [Value(next(self.names), x.element, tolerance=x.tolerance) for x in operands]
        yielded = body(*arguments, *[self.emit(f"linalg.index {x} : index", Value("", "index")) for x in extra])
        inner, self.lines = [*self.lines, f"linalg.yield {_listed(yielded)}"], outer
        return ", ".join(f"{x.name}: {x.type}" for x in arguments), "".join(f"\n    {x}" for x in inner), yielded

    def generic(self, loops, inputs, outputs, body, *, indices=()):
        """Operands come with their indices. The body also gets the index of each loop in `indices`."""
        ins, outs = ([x for x, _ in pairs] for pairs in (inputs, outputs))
        arguments, lines, yielded = self.region(ins + outs, body, [loops.index(x) for x in indices])
        maps = ", ".join(_map(loops, each) for _, each in inputs + outputs)
        types = ", ".join('"parallel"' if x in outputs[0][1] else '"reduction"' for x in loops)
        results = [replace(x, name=next(self.names), tolerance=y.tolerance) for x, y in zip(outs, yielded, strict=True)]
        self.lines.append(
            f"{', '.join(x.name for x in results)} = linalg.generic"
            f" {{indexing_maps = [{maps}], iterator_types = [{types}]}}"
            f"\n    ins({_listed(ins)}) outs({_listed(outs)}) {{\n  ^bb0({arguments}):{lines}\n  }}"
            f" -> ({', '.join(x.type for x in outs)})"
        )
        self.keep(*results)

    def loops_over(self, source, most_others=2):
        """The loops, and the operands: the source, and others that are permuted or broadcast."""
        loops = [f"d{axis}" for axis in range(len(source.shape))]
        own = self.shuffled(loops) if self.chance(0.5) else loops
        axes, inputs = {loop: (source, axis) for axis, loop in enumerate(own)}, [(source, own)]
        for _ in range(self.random.randint(0, most_others)):
            indices = [x if self.chance(0.8) else "0" for x in self.shuffled(loops) if self.chance(0.75)]
            shape = [self.choice([1, 1, 3]) if x == "0" else source.shape[own.index(x)] for x in indices]
            inputs.append((self.operand(shape, source.element if self.chance(0.6) else self.any_element()), indices))
        return loops, axes, inputs

    def element_after(self, source):
        return source.element if self.chance(0.6) else self.choice(FLOATS) if source.tolerance else self.any_element()

    def parallel(self):
        source = self.source(ranks=(0, 1, 2, 2, 3, 3))
        (loops, axes, inputs), reads_init = self.loops_over(source), self.chance(0.3)
        outputs = []
        for _ in range(self.choice([1, 1, 2])):
            indices = self.shuffled(loops) if self.chance(0.4) else loops
            make = self.init if reads_init else self.empty
            outputs.append((make([axes[x] for x in indices], self.element_after(source)), indices))

        def body(*values):
            used = values if reads_init else values[: len(inputs)] + values[len(inputs) + len(outputs) :]
            return [self.expression(used, x.element) for x, _ in outputs]

        self.generic(loops, inputs, outputs, body, indices=[x for x in loops if self.chance(0.2)])

    def combiner(self, element):
        if is_float(element):
            return "arith." + self.choice("addf addf addf mulf maximumf minimumf maxnumf minnumf")
        return "arith." + self.choice("addi addi muli andi ori xori maxsi minsi maxui minui")

    def accumulated(self, name, term, accumulator):
        if name == "arith.mulf":  # Near 1, so that the order decides no overflow.
            term = self.clamped(term, 0.984375, 1.015625)
        return self.op(name, *self.shuffled([term, accumulator]), is_exact=name not in ("arith.addf", "arith.mulf"))

    def reduced_loops(self, source, loops, axes):
        """The loops of the result. Upstream sums narrow floats in their own type, so their sums are short."""
        kept = [x for x in self.shuffled(loops)[1:] if self.chance(0.7)]
        is_short = math.prod(source.shape[axes[x][1]] for x in loops if x not in kept) <= 20
        return kept, is_short

    def reduction(self):
        source = self.source()
        loops, axes, inputs = self.loops_over(source)
        kept, is_short = self.reduced_loops(source, loops, axes)
        indices = [x if x in kept else "0" for x in loops] if self.chance(0.25) else kept
        elements = [self.element_after(source) for _ in range(self.choice([1, 1, 2]))]
        elements = ["f32" if x in ("f16", "bf16") and not is_short else x for x in elements]
        outputs = [(self.init([axes.get(x) for x in indices], element), indices) for element in elements]

        def body(*values):
            terms = [self.expression(values[: len(inputs)], x) for x in elements]
            pairs = zip(terms, values[len(inputs) :], strict=True)
            return [self.accumulated(self.combiner(term.element), term, accumulator) for term, accumulator in pairs]

        self.generic(loops, inputs, outputs, body)

    def selection(self):
        """A max or a min and its index, in the ways that front ends write them."""
        source = self.source(FLOATS + INTEGERS, is_exact=True)
        loops, axes, _ = self.loops_over(source, most_others=0)
        own = sorted(axes, key=lambda x: axes[x][1])
        kept, _ = self.reduced_loops(source, loops, axes)
        outputs = [(self.init([axes[x] for x in kept], x), kept) for x in (source.element, self.choice("i32 i64"))]
        kind, order = self.choice("o u" if is_float(source.element) else "s u"), self.choice("gt ge lt le")
        endings = ({"o": ["imumf", "numf"], "u": []} if is_float(source.element) else {"s": ["si"], "u": ["ui"]})[kind]
        ending = self.choice([*endings, None])

        def body(x, best, place, index):
            index = self.cast(index, place.element)
            if ending is None and self.chance(0.5):
                flag = self.comparison(best, x, kind + order)
                return [self.select(flag, best, x), self.select(flag, place, index)]
            flag = self.comparison(x, best, kind + order)
            name = f"arith.{'max' if order[0] == 'g' else 'min'}{ending}"
            return [self.op(name, x, best) if ending else self.select(flag, x, best), self.select(flag, index, place)]

        self.generic(loops, [(source, own)], outputs, body, indices=[next(x for x in loops if x not in kept)])

    def contraction(self):
        name, attributes = self.choice([*CONTRACTIONS, "matmul", "matmul", "contract", "generic", "generic"]), ""
        spelt = CONTRACTIONS.get(name) or self.choice(
            ["mk kn mn", "bmk kn bmn", "mkl lnk mn", "bmk bkn bmn", "mpk kn pmn"]
        )
        indices = [list(x) for x in spelt.split(" ")]
        loops = list(LOOPS_OF_MATMULS.get(name) or self.shuffled(sorted(set(spelt) - {" "})))
        if name in ("contract", "generic"):
            indices = list(map(self.shuffled, indices))
        elif name in LOOPS_OF_MATMULS:
            for each in indices[:2]:
                each[-2:] = self.shuffled(each[-2:])
            if self.chance(0.25):
                indices[1] = self.choice([["k"], ["k", "n"]])
        if name in (*LOOPS_OF_MATMULS, "contract"):
            attributes = f"indexing_maps = [{', '.join(_map(loops, x) for x in indices)}] "
        a = self.source((*FLOATS, "i8", "i8", "i32"), [len(indices[0])], is_exact=True)
        sizes = {x: self.choice(SIZES) for x in loops} | dict(zip(indices[0], a.shape, strict=True))
        b = self.operand([sizes[x] for x in indices[1]], a.element if self.chance(0.85) else "i8")
        is_short = math.prod(size for x, size in sizes.items() if x not in indices[2]) <= 20
        wide = {"f64": ["f64"], "f32": ["f32"], "i8": ["i32", "i32", "i8", "i64", "f32"], "i32": ["i32"]}
        element = self.choice(wide.get(a.element) or ["f32", "f32", a.element if is_short else "f32"])
        axes = {x: (value, axis) for value, each in ((b, indices[1]), (a, indices[0])) for axis, x in enumerate(each)}
        if all(x in axes for x in indices[2]):
            init = self.init([axes[x] for x in indices[2]], element)
        else:
            init = self.operand([sizes[x] for x in indices[2]], element)
        if name == "generic":
            kind = "f" if is_float(element) else "i"

            def body(x, y, total):
                product = self.op(f"arith.mul{kind}", self.cast(x, element), self.cast(y, element))
                return [self.accumulated(f"arith.add{kind}", product, total)]

            return self.generic(loops, [(a, indices[0]), (b, indices[1])], [(init, indices[2])], body)
        if name in ("matmul", "contract") and self.chance(0.3):
            attributes += "{cast = #linalg.type_fn<cast_unsigned>} "
        text = f"linalg.{name} {attributes}ins({_listed([a, b])}) outs({_listed([init])}) -> {init.type}"
        return self.keep(self.emit(text, init, tolerance=_after(element, is_exact=False)))

    def structured(self, head, inputs, init, tail=None, *, is_exact=True):
        tail = f"-> {init.type}" if tail is None else tail
        text = f"linalg.{head} ins({_listed(inputs)}) outs({_listed([init])}) {tail}"
        self.keep(self.emit(text, init, tolerance=_after(init.element, *inputs, is_exact=is_exact)))

    def named(self):
        kind = self.choice("named named elementwise map arith softmax reduce")
        x = self.source(FLOATS if kind == "softmax" else FLOATS + INTEGERS, is_exact=kind == "softmax")
        rank, suffix = len(x.shape), "f" if is_float(x.element) else "i"
        if kind == "softmax":
            x = x if x.element in ("f32", "f64") or max(x.shape) <= 20 else self.cast(x, "f32")
            return self.structured(
                f"softmax dimension({self.random.randrange(rank)})", [x], self.empty_like(x), is_exact=False
            )
        if kind == "reduce":
            dropped = sorted(
                self.shuffled(range(rank))[: 1 if bits_of(x.element) == 16 else self.random.randint(1, rank)]
            )
            init = self.init([(x, axis) for axis in range(rank) if axis not in dropped], x.element)
            name = self.combiner(x.element).replace("mulf", "addf")
            return self.structured(
                f"reduce {{ {name} }}", [x], init, f"dimensions = {dropped}", is_exact=name != "arith.addf"
            )
        if kind == "named" and suffix == "f" and not x.tolerance and self.chance(0.5):
            name = self.choice("abs ceil floor negf round square tanh erf")
            return self.structured(name, [x], self.empty_like(x), is_exact=name not in ("tanh", "erf"))
        if kind == "elementwise":
            loops = [f"d{axis}" for axis in range(rank)]
            indices = self.shuffled(loops)[: self.random.randint(1, rank)]
            y = self.operand([x.shape[loops.index(each)] for each in indices], x.element)
            name = self.choice("add sub max_signed min_signed" + " mul max_unsigned min_unsigned" * (suffix == "i"))
            maps = ", ".join(_map(loops, each) for each in (loops, indices, loops))
            head = f"elementwise kind=#linalg.elementwise_kind<{name}> indexing_maps = [{maps}]"
            return self.structured(head, [x, y], self.empty_like(x))
        y = self.operand(x.shape, x.element)
        if kind in ("arith", "map"):
            y = self.emit(f"tensor.cast {y.name} : {y.type} to {x.type}", y, dynamic=x.dynamic)
        if kind == "arith":
            return self.keep(self.op(f"arith.{self.choice('add sub')}{suffix}", x, y))
        if kind == "map":
            init = self.empty_like(x, self.element_after(x))
            arguments, lines, (result,) = self.region(
                [x, y, init], lambda a, b, _: [self.expression([a, b], init.element)]
            )
            text = f"linalg.map ins({_listed([x, y])}) outs({_listed([init])}) ({arguments}) {{{lines}\n  }}"
            return self.keep(self.emit(text, init, tolerance=result.tolerance))
        return self.structured(self.choice("add sub max min" + " mul" * (not x.tolerance)), [x, y], self.empty_like(x))

    def movement(self):
        x = self.source(ranks=(1, 2, 2, 3))
        axes = [(x, axis) for axis in range(len(x.shape))]
        match self.choice("transpose broadcast copy"):
            case "transpose":
                order = self.shuffled(range(len(axes)))
                self.structured(
                    "transpose", [x], self.empty([axes[i] for i in order], x.element), f"permutation = {order}"
                )
            case "broadcast" if len(axes) < 3:
                place = self.random.randint(0, len(axes))
                axes.insert(place, self.choice(axes))
                self.structured("broadcast", [x], self.empty(axes, x.element), f"dimensions = [{place}]")
            case _:
                element = "f32" if is_float(x.element) else self.choice(INTEGERS)
                self.structured(
                    f"copy {{cast = #linalg.type_fn<cast_{self.choice('signed unsigned')}>}}",
                    [x],
                    self.empty(axes, element),
                )

    # The ops of tensor.

    def reshape(self):
        x = self.source()
        rank, axis = len(x.shape), self.random.randrange(len(x.shape))
        if axis + 1 < rank and self.chance(0.6):
            shape = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
            y = replace(
                x, shape=shape, dynamic=(*x.dynamic[:axis], any(x.dynamic[axis : axis + 2]), *x.dynamic[axis + 2 :])
            )
            return self.keep(
                self.emit(f"tensor.collapse_shape {x.name} {_groups(rank - 1, axis)} : {x.type} into {y.type}", y)
            )
        inner = self.choice([n for n in (1, 2, 4) if x.shape[axis] % n == 0])
        sizes = [self.size(x, each) for each in range(rank)]
        outer = (
            self.index(self.choice("divsi divui"), sizes[axis], inner)
            if x.dynamic[axis]
            else str(x.shape[axis] // inner)
        )
        sizes[axis : axis + 1] = outer, str(inner)
        shape = (*x.shape[:axis], x.shape[axis] // inner, inner, *x.shape[axis + 1 :])
        y = replace(x, shape=shape, dynamic=tuple(each.startswith("%") for each in sizes))
        if self.chance(0.6):
            text = f"tensor.expand_shape {x.name} {_groups(rank, axis)} output_shape [{', '.join(sizes)}]"
            return self.keep(self.emit(f"{text} : {x.type} into {y.type}", y))
        y = replace(y, shape=y.shape[::-1], dynamic=y.dynamic[::-1])
        names = [each if each.startswith("%") else self.number(each, "index").name for each in sizes[::-1]]
        like = Value("", "index", (rank + 1,), (False,))
        listed = self.emit(f"tensor.from_elements {', '.join(names)} : {like.type}", like)
        return self.keep(
            self.emit(f"tensor.reshape {x.name}({listed.name}) : ({x.type}, {listed.type}) -> {y.type}", y)
        )

    def slice(self):
        x, offsets, sizes, steps, shape = self.source(), [], [], [], []
        allowed_steps = self.choice([[1], [1, 2, 3]])
        for axis, size in enumerate(x.shape):
            offset, step = self.choice([0, self.random.randrange(size)]), self.choice(allowed_steps)
            length = len(range(offset, size, step))
            if x.dynamic[axis] and self.chance(0.7):  # To the end, whatever the size.
                sizes.append(self.index("ceildivsi", self.index("subi", self.size(x, axis), offset), step))
            else:
                sizes.append(str(length := self.random.randint(1, length)))
            offsets, steps, shape = [*offsets, offset], [*steps, step], [*shape, length]
        # Upstream aborts when it drops an axis from a slice with steps.
        kept = [axis for axis, size in enumerate(sizes) if size != "1" or max(steps) > 1 or self.chance(0.2)]
        part = replace(x, shape=tuple(shape[i] for i in kept), dynamic=tuple(sizes[i].startswith("%") for i in kept))
        place = f"{x.name}{offsets} [{', '.join(sizes)}] {steps}"
        if self.chance(0.5):
            return self.keep(self.emit(f"tensor.extract_slice {place} : {x.type} to {part.type}", part))
        y = self.operand(part.shape, x.element)
        y = self.emit(f"tensor.cast {y.name} : {y.type} to {part.type}", part)
        return self.keep(self.emit(f"tensor.insert_slice {y.name} into {place} : {y.type} into {x.type}", x))

    def join(self):
        x = self.source()
        if self.chance(0.5):
            low, high = ([self.random.randint(0, 3) for _ in x.shape] for _ in range(2))
            y, fill = replace(x, shape=tuple(map(sum, zip(low, x.shape, high, strict=True)))), self.scalar(x.element)
            indices = ", ".join(f"{next(self.names)}: index" for _ in x.shape)
            body = f"{{\n  ^bb0({indices}):\n    tensor.yield {fill.name} : {fill.type}\n  }}"
            return self.keep(self.emit(f"tensor.pad {x.name} low{low} high{high} {body} : {x.type} to {y.type}", y))
        axis = self.random.randrange(len(x.shape))
        others = [
            self.operand((*x.shape[:axis], self.choice(SIZES), *x.shape[axis + 1 :]), x.element)
            for _ in range(self.choice([1, 2]))
        ]
        parts = self.shuffled([x, *others])
        shape = (*x.shape[:axis], sum(each.shape[axis] for each in parts), *x.shape[axis + 1 :])
        dynamic = tuple((any if i == axis else all)(each.dynamic[i] for each in parts) for i in range(len(shape)))
        y, names, types = replace(x, shape=shape, dynamic=dynamic), *_listed(parts).split(" : ")
        return self.keep(self.emit(f"tensor.concat dim({axis}) {names} : ({types}) -> {y.type}", y))


def _groups(count, axis):
    """A reassociation in which that group has two axes."""
    return [[x, x + 1] if x == axis else [x + (x > axis)] for x in range(count)]
