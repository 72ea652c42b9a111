"""Draws functions of views, pointwise ops and reductions, each with its arguments and NumPy's results.

The data are small whole numbers, so most results are exact in any order of summation and must match to the bit. A value
that has been through an inexact op carries a bound on its error, and is then kept from ops that could amplify it.
A failure prints the function's source. `python -m support.random_graphs FIRST LAST` checks more seeds.
"""

import contextlib
import dataclasses
import math
import random
import sys
from unittest import mock

import ml_dtypes
import numpy as np

import rockwise as rw
from rockwise.kernels import abstraction, scheduling
from rockwise.runtime import arrays

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
DTYPES = {"bool": np.bool_, "i8": np.int8, "i32": np.int32, "i64": np.int64, **FLOATS}
POISON = 0x7F  # In each byte: NaN, or a number far from any result.
LARGEST = {"i8": 126, "f16": 60000}
EXACT_BELOW = 2**24

# The lengths of axes, and the most elements of any tensor.
SIZES = {
    "odd": ((0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 5, 6, 6, 7, 9, 12), 2000),
    "even": ((1, 2, 3, 4, 8, 8, 16, 16, 24, 32, 33, 64, 64, 96, 128), 30000),
    "long": ((1, 2, 3, 4, 8, 130, 1000, 1031, 2048, 4096, 9001, 20000, 40000), 130000),
    "small-even": ((1, 2, 2, 3, 4, 4, 4, 6, 8, 8, 12), 600),
}
MODES = ("general", "odd", "even", "long", "even-64-bit")


@dataclasses.dataclass
class Value:
    name: str
    data: np.ndarray  # In float64 or int64.
    dtype: str
    error: float = 0.0

    @property
    def shape(self):
        return self.data.shape

    @property
    def peak(self):
        return float(np.abs(self.data).max(initial=0))


@dataclasses.dataclass
class Argument:
    """A view into poisoned memory."""

    memory: np.ndarray
    shape: tuple
    strides: tuple
    offset: int

    def within(self, memory):
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(memory[self.offset :], self.shape, strides)

    def __repr__(self):
        return f"{self.memory.dtype}{list(self.shape)}, strides {self.strides}, offset {self.offset}"


class Unsuitable(Exception):
    """The op that was drawn does not fit its operand."""


def require(condition):
    if not condition:
        raise Unsuitable


def promoted(*values):
    """PyTorch's rule, in which a 0-d tensor counts only if it is of a higher kind."""

    def kind(dtype):
        return 2 if dtype in FLOATS else int(dtype != "bool")

    top = [x for x in values if kind(x.dtype) == max(kind(each.dtype) for each in values)]
    names = {x.dtype for x in [x for x in top if x.shape] or top}
    return max(names | ({"f32"} if {"f16", "bf16"} <= names else set()), key=list(DTYPES).index)


def as_float(dtype):
    return dtype if dtype in FLOATS else "f32"


def rounded(data, dtype):
    return np.asarray(data).astype(DTYPES[dtype]).astype(np.float64 if dtype in FLOATS else np.int64)


def numpy_pad(data, widths, value):
    padded = np.pad(data, [(max(a, 0), max(b, 0)) for a, b in widths], constant_values=value)
    return padded[tuple(slice(max(-a, 0), size + min(b, 0)) for (a, b), size in zip(widths, padded.shape, strict=True))]


def numpy_logsumexp(data, axis, keepdims):
    return np.logaddexp.reduce(data, axis=axis, keepdims=keepdims)


class RandomGraph:
    def __init__(self, seed, sizes, negative_strides=True):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        (self.lengths, self.most), self.negative_strides = SIZES[sizes], negative_strides
        self.is_mostly_dense = sizes != "odd"
        self.arguments, self.inputs, self.values, self.lines, self.used = [], [], [], [], set()
        self.usual_dtype = self.random.choice(["f32", "f32", "f16", "bf16", "i32"])
        self.new_input(self.new_shape())
        views = [self.reshape, self.permute, self.permute, self.slice, self.slice, self.flip, self.broadcast]
        views += [self.repeat, self.tile, self.pad, self.pad, self.concat, self.stack, self.squeeze]
        arithmetic = [self.unary, self.binary, self.binary, self.binary, self.where, self.cast]
        reductions = [self.reduce, self.reduce, self.statistic, self.center, self.center, self.normalize]
        kinds, weights = [views, arithmetic, reductions, [self.update]], [self.random.random() for _ in range(3)]
        wanted = self.random.randint(2, 10)
        while len(self.lines) < wanted:
            with contextlib.suppress(Unsuitable):
                self.random.choice(self.random.choices(kinds, [*(x + 0.1 for x in weights), 0.15])[0])(self.pick())
        computed = [value for value in self.values if not any(value is each for each in self.inputs)]
        self.outputs = [x for x in computed if x.name not in self.used or self.chance(0.15)]
        header = f"def graph({', '.join(value.name for value in self.inputs)}):"
        self.source = "\n    ".join([header, *self.lines, f"return [{', '.join(x.name for x in self.outputs)}]"])

    def __str__(self):
        return "\n".join([self.source, *(f"# x{place}: {each}" for place, each in enumerate(self.arguments))])

    def function(self):
        scope = {"rw": rw}
        exec(self.source, scope)
        return rw.fuse(scope["graph"])

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self):
        return self.values[-1] if self.chance(0.6) else self.random.choice(self.values)

    def axis_of(self, x):
        require(x.shape)
        return self.random.randrange(-len(x.shape), len(x.shape))

    def axes_of(self, x):
        if self.chance(0.5):
            return (self.axis_of(x),)
        return tuple(self.random.sample(range(len(x.shape)), self.random.randint(min(len(x.shape), 1), len(x.shape))))

    def new_shape(self):
        while True:
            shape = tuple(self.random.choices(self.lengths, k=self.random.choice([1, 2, 2, 2, 3, 3, 4])))
            if math.prod(shape) <= self.most and (not self.is_mostly_dense or math.prod(shape) > self.most // 40):
                return shape

    def new_input(self, shape):
        dtype = self.usual_dtype if self.chance(0.75) else self.random.choice(list(DTYPES))
        odds = 0.06 if self.is_mostly_dense else 0.2
        order, strides, extent, offset = list(range(len(shape))), [0] * len(shape), 1, 16
        if self.chance(0.35):
            self.random.shuffle(order)
        for axis in reversed(order):
            if not self.chance(odds / 2):
                strides[axis] = extent * (2 if self.chance(odds) else 1)
                extent = strides[axis] * max(shape[axis], 1) + self.chance(odds) * self.random.choice([1, 3, 8, 16])
            if self.chance(odds / 2) and self.negative_strides:
                offset, strides[axis] = offset + strides[axis] * max(shape[axis] - 1, 0), -strides[axis]
        memory = np.empty(extent + 48, DTYPES[dtype])
        memory.view(np.uint8)[:] = POISON
        argument = Argument(memory, shape, tuple(strides), offset + self.chance(2 * odds) * self.random.randint(1, 4))
        argument.within(memory)[...] = self.numbers.integers(*((0, 2) if dtype == "bool" else (-9, 10)), shape)
        self.arguments.append(argument)
        with np.errstate(invalid="ignore"):  # It has the argument's strides, so the same reshapes are views.
            self.inputs.append(Value(f"x{len(self.inputs)}", argument.within(rounded(memory, dtype)), dtype))
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def partner(self, shape, fits):
        """An earlier value that fits, or else a new argument of this shape."""
        earlier = [value for value in self.values if fits(value.shape)]
        return self.random.choice(earlier) if earlier and self.chance(0.6) else self.new_input(tuple(shape))

    def broadcasting_partner(self, x):
        def fits(shape):
            pairs = zip(shape[::-1], x.shape[::-1], strict=False)
            return (
                all(a == b or 1 in (a, b) for a, b in pairs) and np.broadcast(x.data, np.empty(shape)).size <= self.most
            )

        shape = [1 if self.chance(0.2) else size for size in x.shape]
        return self.partner(shape[self.chance(0.3) * self.random.randint(0, len(shape)) :], fits)

    def add(self, text, operands, data, dtype=None, error=None):
        """By default it has the first operand's dtype, and moves its operands' errors."""
        dtype, error = dtype or operands[0].dtype, max(x.error for x in operands) if error is None else error
        data = np.asarray(data, np.float64 if dtype in FLOATS else np.int64)
        value = Value(f"t{len(self.lines)}", data, dtype, error)
        require(data.size <= self.most and data.ndim <= 6 and error < 0.01)
        require(value.peak <= LARGEST.get(dtype, EXACT_BELOW))
        self.lines.append(f"{value.name} = {text.format(*(x.name for x in operands))}  # {dtype}{list(data.shape)}")
        self.used.update(x.name for x in operands)
        self.values.append(value)
        return value

    def like_numpy(self, name, x, *options):
        return self.add(f"rw.{name}({{}}, {', '.join(map(repr, options))})", [x], getattr(np, name)(x.data, *options))

    def reshape(self, x):
        shape, rest = [], x.data.size
        for _ in range(self.random.randint(0, 3)):
            divisors = [size for size in (*range(1, 17), 32, 64, *x.shape) if size and rest % size == 0]
            shape.append(self.random.choice(divisors))
            rest //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), -1 if self.chance(0.3) else rest)
        self.like_numpy("reshape", x, tuple(shape))

    def permute(self, x):
        self.like_numpy("permute_dims", x, tuple(self.random.sample(range(len(x.shape)), len(x.shape))))

    def slice(self, x):
        def item(size):
            if self.chance(0.4) or not size:
                return slice(None)
            if self.chance(0.15):
                return self.random.randrange(-size, size)
            unit = self.random.choice([1, 4, 8]) if size >= 16 else 1
            start, stop = sorted(self.random.sample(range(0, size + 1 + unit, unit), 2))
            step = self.random.choice([1, 1, 1, 1, 2, 3, -1, -2])
            return slice(start, stop, step) if step > 0 else slice(stop - 1, start - size - 1, step)

        index = tuple(map(item, x.shape)) + (None,) * self.chance(0.1)
        self.add(f"{{}}[{index}]", [x], x.data[index])

    def flip(self, x):
        self.like_numpy("flip", x, self.axes_of(x))

    def broadcast(self, x):
        shape = (self.random.randint(1, 3),) * self.chance(0.5)
        shape += tuple(self.random.choice(self.lengths[:8]) if size == 1 else size for size in x.shape)
        self.like_numpy("broadcast_to", x, shape)

    def repeat(self, x):
        self.like_numpy("repeat", x, self.random.choice([1, 2, 2, 3, 4]), self.axis_of(x))

    def tile(self, x):
        self.like_numpy("tile", x, tuple(self.random.choices([1, 1, 2, 3], k=self.random.randint(1, 3))))

    def squeeze(self, x):
        if 1 in x.shape:
            self.like_numpy("squeeze", x, x.shape.index(1))
        else:
            self.like_numpy("expand_dims", x, self.random.randint(0, len(x.shape)))

    def pad(self, x):
        choices = [0, 0, 0, 1, 2, 3, -1, -2, *[4, 8, 8, -4, -8] * self.is_mostly_dense]
        widths = tuple(tuple(self.random.choices(choices, k=2)) if self.chance(0.7) else (0, 0) for _ in x.shape)
        require(x.shape and all(size + a + b >= 0 for size, (a, b) in zip(x.shape, widths, strict=True)))
        value = self.random.randint(0, 1 if x.dtype == "bool" else 5)
        self.add(f"rw.pad({{}}, {widths}, value={value})", [x], numpy_pad(x.data, widths, value))

    def concat(self, x):
        axis, parts = self.axis_of(x), [x]
        for _ in range(self.random.randint(1, 2)):
            shape = list(x.shape)
            shape[axis] = self.random.choice([size for size in self.lengths if size <= 2 * x.shape[axis] + 2])
            others = np.delete(x.shape, axis).tolist()
            parts.append(
                self.partner(shape, lambda s, o=others: len(s) == len(o) + 1 and np.delete(s, axis).tolist() == o)
            )
        self.join("concat", parts, axis)

    def stack(self, x):
        self.join("stack", [x, self.partner(x.shape, lambda shape: shape == x.shape)], self.axis_of(x))

    def join(self, name, parts, axis):
        self.random.shuffle(parts)
        text = f"rw.{name}([{', '.join(['{}'] * len(parts))}], {axis})"
        self.add(text, parts, getattr(np, name)([part.data for part in parts], axis), promoted(*parts))

    def unary(self, x):
        require(x.dtype != "bool")
        text, function = self.random.choice(
            [("-{}", np.negative), ("abs({})", np.abs), ("{} + 3", lambda a: a + 3), ("{}.relu()", lambda a: a.clip(0))]
        )
        if self.chance(0.2):
            self.add("rw.tanh({})", [x], np.tanh(x.data), as_float(x.dtype), x.error + 2e-6)
        else:
            self.add(text, [x], function(x.data), error=x.error and x.error + 1e-6 * (x.peak + 3))

    def binary(self, x, y=None):
        x, y = self.random.sample([x, y or self.broadcasting_partner(x)], 2)
        name = self.random.choice(["add", "subtract", "subtract", "multiply", "maximum", "less"])
        dtype, error = promoted(x, y), x.error + y.error
        require(dtype != "bool" and not (error and name == "less") and max(x.peak, y.peak) <= LARGEST.get(dtype, 1e9))
        data = getattr(np, name)(x.data, y.data)
        error = x.error * (y.peak + 1) + y.error * (x.peak + 1) if name == "multiply" else error
        error = error and error + 1e-6 * float(np.abs(data).max(initial=0))
        self.add(f"rw.{name}({{}}, {{}})", [x, y], data, "bool" if name == "less" else dtype, error)

    def where(self, x):
        y = self.broadcasting_partner(x)
        require(not x.error)
        self.add("rw.where({0} > 0, {0}, {1})", [x, y], np.where(x.data > 0, x.data, y.data), promoted(x, y))

    def cast(self, x):
        dtype = self.random.choice(list(DTYPES))
        require(not x.error and x.peak <= LARGEST.get(dtype, EXACT_BELOW))
        self.add(f"{{}}.astype('{dtype}')", [x], rounded(x.data, dtype), dtype)

    def reduce(self, x, keepdims=False):
        name = self.random.choice(["sum", "sum", "sum", "max", "min", "argmax", "argmin", "any", "all"])
        axes, keepdims = self.axes_of(x), keepdims or self.chance(0.4)
        require(name in ("sum", "any", "all") or all(x.shape[axis] for axis in axes))
        require(name in ("sum", "max", "min") or not x.error)
        dtype, error = {"any": "bool", "all": "bool", "max": x.dtype, "min": x.dtype}.get(name, "i64"), x.error
        if name == "sum":
            dtype, magnitude = x.dtype if x.dtype in FLOATS else "i64", np.abs(x.data).sum(axes).max(initial=0)
            require(magnitude < EXACT_BELOW)
            error = error and error * math.prod(x.shape[axis] for axis in axes) + 1e-5 * magnitude
        elif name.startswith("arg"):
            axes = axes[0] if axes else None
        data = getattr(np, name)(x.data, axis=axes, keepdims=keepdims)
        return self.add(f"rw.{name}({{}}, axis={axes}, keepdims={keepdims})", [x], data, dtype, error)

    def statistic(self, x, keepdims=False):
        name, axes = self.random.choice(["mean", "var", "logsumexp"]), self.axes_of(x)
        require(all(x.shape[axis] for axis in axes))
        keepdims, error = keepdims or self.chance(0.4), x.error + 3e-6 * (x.peak + 10)
        function = numpy_logsumexp if name == "logsumexp" else getattr(np, name)
        data = function(x.data.astype(float), axis=axes, keepdims=keepdims)
        text = f"rw.{name}({{}}, axis={axes}, keepdims={keepdims})"
        return self.add(text, [x], data, as_float(x.dtype), error * (2 * x.peak + 1 if name == "var" else 1))

    def center(self, x):
        self.binary(x, self.random.choice([self.reduce, self.reduce, self.statistic])(x, keepdims=True))

    def normalize(self, x):
        axes, data = self.axes_of(x), x.data.astype(float)
        require(x.data.size)
        if self.chance(0.5):
            data, error = data - numpy_logsumexp(data, axes, True), 2 * x.error + 3e-6 * (x.peak + 10)
            self.add(f"rw.log_softmax({{}}, {axes})", [x], data, as_float(x.dtype), error)
        else:
            data = data / np.sqrt((data * data).mean(axes, keepdims=True) + 1)
            error = (x.error + 3e-6) * (1 + float(np.abs(data).max()))
            self.add(f"rw.rms_norm({{}}, axis={axes}, eps=1.0)", [x], data, as_float(x.dtype), error)

    def update(self, x):
        require(not x.error)
        target = self.random.choice([each for each in self.inputs if each.shape == x.shape] or [None])
        target = target if target and self.chance(0.8) else self.new_input(x.shape)
        require(0 not in self.arguments[int(target.name[1:])].strides and x.peak <= LARGEST.get(target.dtype, 1e9))
        self.lines.append(f"{target.name}.copy_({x.name})")
        self.used.add(x.name)
        target.data[...] = rounded(x.data, target.dtype)  # Its views see that.


def check_value(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, DTYPES[expected.dtype]), expected.name
    actual = actual.view(np.uint8) if expected.dtype == "bool" else actual
    if expected.error:
        step = float(ml_dtypes.finfo(actual.dtype).eps)
        np.testing.assert_allclose(actual.astype(float), expected.data, step, expected.error, err_msg=expected.name)
    else:
        np.testing.assert_array_equal(actual.astype(float), rounded(expected.data, expected.dtype), expected.name)


def check_results(graph, outputs, memories):
    """`memories` are those of the arguments after the call. Only the elements of an updated one may have changed."""
    for actual, expected in zip(outputs, graph.outputs, strict=True):
        check_value(actual, expected)
    for memory, argument, expected in zip(memories, graph.arguments, graph.inputs, strict=True):
        check_value(argument.within(memory), expected)
        argument.within(memory)[...] = argument.within(argument.memory)
        assert memory.tobytes() == argument.memory.tobytes(), f"a write beside {expected.name}"


@contextlib.contextmanager
def poisoned_outputs():
    """For NumPy and PyTorch."""
    new_array, new_tensor = arrays.ArrayAdapter.empty, arrays._PyTorch.empty

    def array(*arguments):
        if isinstance(result := new_array(*arguments), np.ndarray):
            result.reshape(-1).view(np.uint8)[:] = POISON
        return result

    def tensor(*arguments):
        if (result := new_tensor(*arguments)).numel():
            result.untyped_storage().fill_(POISON)
        return result

    with (
        mock.patch.object(arrays.ArrayAdapter, "empty", array),
        mock.patch.multiple(arrays._PyTorch, empty=tensor, empties=arrays.ArrayAdapter.empties),
    ):
        yield


@contextlib.contextmanager
def planning_for(mode):
    """In all modes but "general", small problems get the plans of large ones."""
    with contextlib.ExitStack() as patches:
        if mode != "general":
            patches.enter_context(mock.patch.object(scheduling, "GENERAL_ELEMENTS", 0))
        if mode.endswith("64-bit"):
            patches.enter_context(mock.patch.object(abstraction, "MAX_32_BIT_INDEX", 0))
        yield


def draw(seed, mode, **options):
    return RandomGraph(seed, "odd" if mode == "general" else mode.split("-")[0], **options)


def check_in_simulator(seed, mode, arch):
    """Gives the launches."""
    graph = draw(seed, mode)
    memories = [argument.memory.copy() for argument in graph.arguments]
    try:
        with planning_for(mode), poisoned_outputs(), rw.simulate(arch, multiprocessors=(1, 4, 132)[seed % 3]) as sim:
            outputs = graph.function()(*map(Argument.within, graph.arguments, memories))
        check_results(graph, outputs, memories)
    except Exception as error:
        error.add_note(f"seed {seed}, mode {mode}, on {arch}:\n{graph}")
        raise
    return sim.launches


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check_in_simulator(seed, MODES[seed % len(MODES)], ("gfx942", "sm_90a")[seed % 2])
