"""A fused function means what its Python says: state that it reads, numbers that it is passed, and its lifetime."""

import copy
import dataclasses
import enum
import functools
import gc
import itertools
import math
import numbers
import operator
import os
import pickle
import random as python_random
import threading
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw

X = np.float32([1, 2, 3])
CONFIG = {"lr": 2.0, "betas": [(2.0, 0.0)]}
SCALE = 2.0


class Mode(enum.IntEnum):
    A, B = 2, 3


class Base:
    factor = 2.0

    def scale(self):
        return self.factor


class Layer(Base):
    def __init__(self):
        self.training, self.inner, self._rate = True, types.SimpleNamespace(p=2.0), 2.0

    @property
    def rate(self):
        return self._rate

    def scale(self):
        return super().scale()

    @rw.fuse
    def forward(self, x):
        return x * self.inner.p if self.training else x


class Slotted:
    __slots__ = ("p",)


class Scaling:
    def __mul__(self, other):
        return SCALE * other


def global_scale():
    return SCALE


def counter():
    value = 2.0

    def change():
        nonlocal value
        value = 3.0

    return (lambda: value), change


def cases(patch):
    """Each reads 2, and then 3 after its change."""
    layer, slotted, table, (read, change), module = (
        Layer(),
        Slotted(),
        np.array([2.0]),
        counter(),
        types.ModuleType("m"),
    )
    slotted.p, module.p, chosen, name = 2.0, 2.0, [Mode.A, math.floor], "p"
    (local := threading.local()).p = 2.0
    partial = functools.partial(lambda c: c["lr"], CONFIG)
    return {
        "dict": (lambda: CONFIG["lr"], lambda: patch.setitem(CONFIG, "lr", 3.0)),
        "nested": (lambda: CONFIG["betas"][0][0], lambda: patch.setitem(CONFIG, "betas", [(3.0, 0.0)])),
        "new key": (lambda: CONFIG.get("new", 2), lambda: patch.setitem(CONFIG, "new", 3)),
        "callee's closure": (read, change),
        "callee's global": (global_scale, lambda: patch.setitem(globals(), "SCALE", 3.0)),
        "attribute": (lambda: layer.inner.p, lambda: setattr(layer.inner, "p", 3.0)),
        "replaced object": (lambda: layer.inner.p, lambda: setattr(layer, "inner", types.SimpleNamespace(p=3))),
        "property": (lambda: layer.rate, lambda: setattr(layer, "_rate", 3.0)),
        "class attribute": (lambda: layer.scale(), lambda: patch.setattr(Base, "factor", 3.0)),
        "shadowed": (layer.scale, lambda: setattr(layer, "factor", 3.0)),
        "getattr": (lambda: getattr(layer.inner, name), lambda: setattr(layer.inner, "p", 3.0)),
        "new attribute": (lambda: getattr(layer, "gain", 2), lambda: setattr(layer, "gain", 3)),
        "slot": (lambda: slotted.p, lambda: setattr(slotted, "p", 3.0)),
        "module": (lambda: module.p, lambda: setattr(module, "p", 3.0)),
        "partial": (partial, lambda: patch.setitem(CONFIG, "lr", 3.0)),
        "array": (lambda: table[0], lambda: table.fill(3)),
        "enum": (lambda: 2 if chosen[0] is Mode.A else 3, lambda: chosen.__setitem__(0, Mode.B)),
        "special method": (lambda: Scaling() * 1, lambda: patch.setitem(globals(), "SCALE", 3.0)),
        "thread-local": (lambda: local.p, lambda: setattr(local, "p", 3.0)),
        "new in a module": (lambda: getattr(module, "q", 2), lambda: setattr(module, "q", 3)),
        "computed name": (
            lambda: getattr(layer, "fact" + "or"[: len(name) + 1]),
            lambda: patch.setattr(Base, "factor", 3),
        ),
        "environment": (lambda: float(os.getenv("GAIN", "2")), lambda: patch.setenv("GAIN", "3")),
        "function": (lambda: chosen[1](2.5), lambda: chosen.__setitem__(1, math.ceil)),
    }


@pytest.mark.parametrize("name", cases(None))
def test_changed_state_is_seen_and_unchanged_state_is_not_traced_again(monkeypatch, name):
    (read, change), traces = cases(monkeypatch)[name], []
    function = rw.fuse(lambda x: traces.append(None) or x * read())
    assert_array_equal([function(X), function(X)], [2 * X, 2 * X])
    change()
    assert_array_equal([function(X), function(X)], [3 * X, 3 * X])
    assert len(traces) == 2


def test_a_method_follows_its_own_instance():
    first, second = Layer(), Layer()
    second.inner.p = 5.0
    assert_array_equal([first.forward(X), second.forward(X)], [2 * X, 5 * X])
    first.training = False
    assert_array_equal([first.forward(X), second.forward(X)], [X, 5 * X])


def test_a_pytorch_module_follows_its_mode_and_is_not_traced_again_for_new_weights():
    torch, traces = pytest.importorskip("torch"), []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.layers = torch.randn(3), torch.nn.ModuleList([torch.nn.Dropout(0.5)])

        @rw.fuse
        def scaled(self, x, weight):
            traces.append(None)
            return x * weight * (self.layers[0].p if self.training else float(self.weight.shape[0]))

        def forward(self, x):
            return self.scaled(x, self.weight)

    model, x = Model(), torch.randn(3)
    for change, factor in [(model.train, 0.5), (model.eval, 3), (model.train, 0.5), (model.weight.neg_, 0.5)]:
        change()
        torch.testing.assert_close(model(x), x * model.weight * factor)
    assert len(traces) == 2
    model.layers[0].p = 0.25
    torch.testing.assert_close(model(x), x * model.weight * 0.25)


def test_layers_that_a_fused_method_calls_follow_their_modes_hooks_and_buffers():
    torch = pytest.importorskip("torch")

    class Inner(torch.nn.Module):
        def forward(self, x):
            return x * (2.0 if self.training else 3.0)

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.gains = Inner(), torch.nn.Buffer(torch.tensor([1.0, 1.0]))

        def forward(self, x):
            for layer in self.children():
                x = layer(x)
            return x * math.sqrt(self.gains[0])

        @rw.fuse
        def predict(self, x):
            return self(x)

    model, x = Outer(), torch.randn(3)
    hook = functools.partial(model.inner.register_forward_hook, lambda layer, inputs, y: y * 5.0)
    for change in (model.train, model.eval, hook, lambda: model.gains.mul_(4)):
        change()
        torch.testing.assert_close(model.predict(x), model(x))


def test_ordinary_objects_of_other_libraries_are_followed_and_not_traced_again():
    torch, transformers, traces = pytest.importorskip("torch"), pytest.importorskip("transformers"), []
    config, weight = transformers.LlamaConfig(rms_norm_eps=2.0), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)

    @rw.fuse
    def function(x):
        traces.append(None)
        return x * (config.rms_norm_eps * float(optimizer.param_groups[0]["lr"]) * torch.is_grad_enabled())

    for _ in range(3):
        assert_array_equal(function(X), 2 * X)
        weight.sum().backward(), optimizer.step()
    assert len(traces) == 1
    config.rms_norm_eps = optimizer.param_groups[0]["lr"] = 3.0
    assert_array_equal(function(X), 9 * X)
    with torch.no_grad():
        assert_array_equal(function(X), 0 * X)


def test_the_class_of_a_dataclass_argument_is_followed_and_each_call_gets_its_own_results(monkeypatch):
    @dataclasses.dataclass
    class Settings:
        tags: list

        def scale(self):
            return CONFIG["lr"]

    function = rw.fuse(lambda x, settings: (x * settings.scale(), Settings([])))
    function(X, Settings([]))[1].tags.append("first")
    assert function(X, Settings([]))[1].tags == []
    monkeypatch.setitem(CONFIG, "lr", 3.0)
    assert_array_equal(function(X, Settings([]))[0], 3 * X)
    with pytest.raises(rw.UnsupportedError, match="may also read as CONFIG"):
        rw.fuse(lambda x, config: config.update(lr=5.0) or x * CONFIG["lr"])(X, CONFIG)


def test_a_function_that_changes_or_draws_from_state_does_so_at_each_call():
    state, steps, generator = {"step": 0}, itertools.count(1), np.random.default_rng(0)

    def count():
        state["step"] += 1
        return state["step"]

    for read in (
        count,
        lambda: next(steps),
        lambda: generator.random(),
        lambda: python_random.random(),
        np.random.rand,
    ):
        function = rw.fuse(lambda x, read=read: x * read())
        assert len({function(X)[0] for _ in range(3)}) == 3
    assert state["step"] == 3


NUMBER_QUESTIONS = [
    lambda k: k in {1, 2},
    lambda k: k in (1, 2.5),
    lambda k: {1: 5, 2.5: 7}.get(k, 0),
    lambda k: isinstance(k, float),
    lambda k: isinstance(k + 1, numbers.Integral),
    lambda k: type(k) is int,
    lambda k: len(f"{k:.1f}") + len(str(k)),
    lambda k: divmod(k, 2)[0] + math.ceil(k),
    lambda k: float(k).is_integer() + k.real,
    lambda k: np.array(k).item(),
]


@pytest.mark.parametrize("question", NUMBER_QUESTIONS)
def test_a_run_time_number_answers_as_python_does(question):
    function = rw.fuse(lambda x, k: x * question(k))
    for k in (1, 30, 2.5, 2, 1.0):
        assert_array_equal(function(X, k), X * question(k))


def test_an_enum_keeps_its_identity_and_a_caught_error_holds_for_its_own_numbers():
    def function(x, mode, a):
        try:
            return x * (1 / a) + (mode is Mode.A)
        except ZeroDivisionError:
            return -x

    fused = rw.fuse(function)
    for arguments in ((Mode.A, 2), (Mode.B, 2), (Mode.A, 0), (Mode.A, 4)):
        assert_array_equal(fused(X, *arguments), function(X, *arguments))


def test_long_host_arithmetic_is_evaluated_once_for_each_step():
    def function(x, a):
        for _ in range(2000):
            a = (a * a + a) % 1.0
        return x * a

    fused = rw.fuse(function)
    for a in (0.3, 0.7):
        assert_allclose(fused(X, a), function(X, a), 1e-6)


@pytest.mark.long
def test_long_lists_of_numbers_take_few_launches_and_keep_their_values():
    generator = np.random.default_rng(0)
    floats, integers = generator.normal(size=(50, 100)), generator.integers(-(2**63), 2**63, 300)
    with rw.simulate() as simulation:
        assert_array_equal(rw.asarray(floats.tolist()), floats.astype(np.float32), strict=True)
    assert len(simulation.launches) < 30
    assert_array_equal(rw.asarray(integers.tolist()), integers, strict=True)
    assert_array_equal(rw.asarray(list(integers > 0)), integers > 0, strict=True)
    assert_array_equal(rw.asarray(floats[0].tolist(), "f64"), floats[0], strict=True)
    function = rw.fuse(lambda x, a: x[0] + rw.asarray([a * k for k in range(40)], "i8"))
    assert_array_equal([function(X, 2), function(X, -3)], [1 + 2 * np.arange(40), 1 - 3 * np.arange(40)])
    with pytest.raises(rw.ArgumentError, match="128 does not fit i8"):
        function(X, 4)


def test_a_traced_tensor_answers_for_the_callers_kind_of_array():
    torch = pytest.importorskip("torch")

    def function(x):
        kinds = [isinstance(x, torch.Tensor), torch.is_tensor(x * 2), isinstance(x, np.ndarray), isinstance(x, tuple)]
        return x + 0, kinds, x.dtype in {torch.float32}, x.dtype in {np.dtype("f4")}, is_f32(x)

    def is_f32(x):
        dtype = x.dtype
        return dtype is torch.float32, str(dtype)

    for x in (X, torch.tensor(X)):
        assert rw.fuse(function)(x)[1:] == function(x)[1:]
    with pytest.raises((rw.Error, RuntimeError)):
        rw.fuse(lambda x: torch.as_tensor(x))(torch.tensor(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat(2),
        lambda x: x.repeat(2, 1),
        lambda x: x - x.max(1)[0],
        lambda x: x.min(axis=0, keepdims=True)[0],
        lambda x: (lambda values, indices: values)(*x.max(1)),
    ],
)
def test_spellings_that_pytorch_reads_differently_are_refused_on_its_tensors(random, function):
    torch, fused, x = pytest.importorskip("torch"), rw.fuse(function), random(2, 2)
    with pytest.raises(rw.ArgumentError, match=rf"py:{function.__code__.co_firstlineno}: .* in PyTorch"):
        fused(torch.tensor(x))
    assert type(fused(x)) is np.ndarray


def test_the_documented_methods_stay_on_pytorch_tensors(random):
    def function(x):
        return x.repeat(2, axis=0), x - x.max(1)[:, None], x.var(1), x.var(0, ddof=1)

    torch, x = pytest.importorskip("torch"), random(3, 4)
    torch.testing.assert_close(rw.fuse(function)(torch.tensor(x)), tuple(map(torch.tensor, function(x))))


def test_a_model_with_a_fused_method_is_freed_at_once():
    layer = Layer()
    layer.forward(X), rw.fuse(lambda x, method: x * method())(X, layer.scale)
    reference = weakref.ref(layer)
    gc.disable()
    try:
        del layer
        assert reference() is None
    finally:
        gc.enable()


@rw.fuse(static="power")
def raised(x, power):
    return x * x if power == 2 else x


def test_fused_functions_can_be_pickled_and_copied():
    layer = Layer()
    layer.scaled = rw.fuse(layer.forward)
    layer.scaled(X), raised(X, 2)
    assert_array_equal(pickle.loads(pickle.dumps(raised))(X, 2), X * X)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        duplicate.inner.p = 7.0
        assert_array_equal([duplicate.scaled(X), layer.scaled(X)], [7 * X, 2 * X])


def test_state_that_is_read_through_an_attrgetter_or_a_metaclass():
    class Registry(type):
        @property
        def rate(cls):
            return settings.inner.q

    class Optimiser(metaclass=Registry):
        pass

    settings = types.SimpleNamespace(inner=types.SimpleNamespace(p=2.0, q=2.0))
    getter = operator.attrgetter("inner.p")
    reads = lambda: getter(settings), lambda: operator.attrgetter("inner.p")(settings), lambda: Optimiser.rate
    functions = [rw.fuse(lambda x, read=read: x * read()) for read in reads]
    for value in (2.0, 3.0):
        settings.inner.p = settings.inner.q = value
        for function in functions:
            assert_array_equal(function(X), X * value)


def test_an_array_under_a_key_that_is_computed():
    config = {"gain": 2.0, "layer0": np.ones(1 << 14)}
    function = rw.fuse(lambda x: x * config["gain"] * config[f"layer{x.ndim * 0}"][1].item())
    for value in (1, 5):
        config["layer0"][1] = value
        assert_array_equal(function(X), X * 2.0 * value)
