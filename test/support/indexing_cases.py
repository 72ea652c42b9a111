"""Functions that index, each with PyTorch's or NumPy's own, and random chains of gathers and scatters among views."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw

BF16 = ml_dtypes.bfloat16


def wide(array):
    return array.astype(np.int64 if array.dtype.kind in "iub" else np.float64)


def torch_function(name, **options):
    """On NumPy arrays."""

    def call(*arguments):
        torch = pytest.importorskip("torch")
        operands = [torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in arguments]
        return getattr(torch if hasattr(torch, name) and "scatter" in name else torch.nn.functional, name)(
            *operands, **options
        ).numpy()

    return call


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def scattered(x, axis, index, source, is_added=False):
    result = x.copy()
    for at in np.ndindex(index.shape):
        place = (*at[:axis], index[at], *at[axis + 1 :])
        result[place] = result[place] + source[at] if is_added else source[at]
    return result


def _floats(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def _labels(rng, count, classes):
    return np.where(rng.random(count) < 0.2, -100, rng.integers(0, classes, count))


# Each makes its arguments from a generator and a number of rows. Then come Rockwise's function, the reference on
# float64 and int64, the tolerance, and the number of kernels.
CASES = {
    "take with work around it": (
        lambda rng, n: (_floats(rng, 37, 11).T, rng.integers(-40, 30, (n, 61), np.int32)[:, ::2]),
        lambda x, i: rw.relu(rw.take(x, i * 3 + 5)) + 1,
        lambda x, i: np.maximum(np.take(x, i * 3 + 5), 0) + 1,
        1e-6,
        1,
    ),
    "embedding": (
        lambda rng, n: (rng.integers(-50, 50, (2, n // 2)), _floats(rng, 50, 64, dtype=BF16)),
        lambda i, table: rw.embedding(i, table, padding_idx=3),
        lambda i, table: table[i],
        0,
        1,
    ),
    "embedding with max_norm": (
        lambda rng, n: (rng.integers(0, 50, n), _floats(rng, 50, 40, dtype=np.float16)),
        lambda i, table: rw.embedding(i, table, max_norm=6.0),
        torch_function("embedding", max_norm=6.0),
        2e-3,
        1,
    ),
    "bag of embeddings": (
        lambda rng, n: (rng.integers(0, 50, (n // 4, 9)), _floats(rng, 50, 32)),
        lambda i, table: table[i].sum(1),
        lambda i, table: table[i].sum(1),
        1e-5,
        1,
    ),
    "take_along_axis at the argmax": (
        lambda rng, n: (_floats(rng, n, 45), _floats(rng, 45, n).T),
        lambda x, y: rw.take_along_axis(y, x.argmax(1, keepdims=True), 1),
        lambda x, y: np.take_along_axis(y, x.argmax(1, keepdims=True), 1),
        0,
        1,
    ),
    "gather from a corner": (
        lambda rng, n: (rng.integers(-99, 99, (7, n + 2, 40), np.int8), rng.integers(0, 7, (2, n, 33), np.uint8)),
        lambda x, i: rw.gather(x, 0, i),
        lambda x, i: np.take_along_axis(x[:, :-2, :33], i, 0),
        0,
        1,
    ),
    "log_softmax at labels": (
        lambda rng, n: (_floats(rng, n, 70), rng.integers(0, 70, (n, 1))),
        lambda x, i: rw.take_along_axis(rw.log_softmax(x), i, -1),
        lambda x, i: np.take_along_axis(log_softmax(x), i, -1),
        1e-5,
        1,
    ),
    "cross_entropy": (
        lambda rng, n: (_floats(rng, n, 56, dtype=BF16), _labels(rng, n, 56)),
        rw.cross_entropy,
        torch_function("cross_entropy"),
        4e-3,
        2,
    ),
    "scatter with equal indices": (
        lambda rng, n: (_floats(rng, n + 1, 20), rng.integers(0, 20, (n, 33)), _floats(rng, 35, n).T),
        lambda x, i, source: rw.scatter(x, 1, i, source * 2),
        lambda x, i, source: scattered(x, 1, i, source * 2),
        0,
        3,
    ),
    "scatter_add of rows": (
        lambda rng, n: (
            _floats(rng, 9, 32, dtype=np.float16),
            rng.integers(0, 9, (n, 1)),
            _floats(rng, n, 32, dtype=np.float16),
        ),
        lambda x, i, source: rw.scatter_add(x, 0, rw.broadcast_to(i, source.shape), source),
        lambda x, i, source: torch_function("scatter_add")(x, 0, np.broadcast_to(i, source.shape), source),
        1e-3,
        3,
    ),
}
SMALL, LARGE = 12, 600


def arguments_of(name, rows):
    return CASES[name][0](np.random.default_rng(rows), rows)


def check(name, arguments, result):
    _, _, reference, tolerance, _ = CASES[name]
    np.testing.assert_allclose(wide(result), reference(*map(wide, arguments)), tolerance, tolerance, strict=True)


class NumPy:
    """With the functions of Rockwise that NumPy lacks."""

    def __getattr__(self, name):
        return getattr(np, name)

    scatter = staticmethod(scattered)

    @staticmethod
    def scatter_add(*operands):
        return scattered(*operands, is_added=True)


def random_chain(seed):
    """Gives arrays of small whole numbers, and a function of a library and those arrays, whose results are exact."""
    rng = np.random.default_rng(seed)
    sizes = (1, 2, 4, 8, 16) if seed % 2 else (1, 2, 3, 5, 12)
    arrays, steps = [], []

    def argument(shape, low, high, dtype):
        order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
        arrays.append(rng.integers(low, high, [shape[x] for x in order]).astype(dtype).transpose(np.argsort(order)))
        return len(arrays) - 1

    def next_step(x):
        axis, count = int(rng.integers(x.ndim)), int(rng.choice(sizes))
        length, before = x.shape[axis], (slice(None),) * axis
        index_type = rng.choice([np.int32, np.int64])
        along = [count if each == axis else size for each, size in enumerate(x.shape)]
        match rng.choice(
            ["take", "along", "scatter"] * 2 + ["permute", "slice", "reshape", "pad", "sum", "unary", "unary"]
        ):
            case "take":
                i = argument([count], -length, length, index_type)
                return lambda xp, x, given: x[(*before, given[i])]
            case "along":
                i = argument([size if rng.random() < 0.7 else 1 for size in along], 1 - length, length + 1, index_type)
                return lambda xp, x, given: xp.take_along_axis(x, given[i] - 1, axis)
            case "scatter":
                i = argument(x.shape, -count, count, index_type)
                target, name = argument(along, -5, 5, np.float32), str(rng.choice(["scatter", "scatter_add"]))
                return lambda xp, x, given: getattr(xp, name)(given[target], axis, given[i], x)
            case "permute":
                order = rng.permutation(x.ndim).tolist()
                return lambda xp, x, given: xp.permute_dims(x, order)
            case "slice":
                part = slice(int(rng.integers(length)), None, int(rng.choice([1, 2, -1])))
                return lambda xp, x, given: x[(*before, part)]
            case "reshape":
                shape = [size for size in rng.permutation(x.shape).tolist() if size > 1] or [1]
                shape.insert(int(rng.integers(len(shape) + 1)), 1) if rng.random() < 0.5 else None
                return lambda xp, x, given: xp.reshape(x, shape)
            case "pad":
                widths = [(count % 5, 4) if each == axis else (0, 0) for each in range(x.ndim)]
                return lambda xp, x, given: xp.pad(x, widths)
            case "sum":
                is_used_again = rng.random() < 0.5
                return lambda xp, x, given: (
                    x.sum(axis, keepdims=True) - x if is_used_again else x.sum(axis, keepdims=True)
                )
        return rng.choice([lambda xp, x, given: xp.abs(x), lambda xp, x, given: 1 - x])

    value = arrays[argument(rng.choice(sizes, 3).tolist(), -9, 9, rng.choice([np.float32, np.int32]))]
    for _ in range(5):
        steps.append(next_step(value))
        value = steps[-1](NumPy(), value, arrays)

    def function(xp, *given):
        values = [given[0]]
        for step in steps:
            values.append(step(xp, values[-1], given))
        return values[-1], values[seed % len(values)]

    return arrays, function


def filling(x, i):
    """Each function with the mode "fill", for x = [1, 2, 3, 4] and the indices below."""
    reads = rw.take, rw.take_along_axis, lambda x, i, mode: rw.gather(rw.exp(x - x), 0, i, mode=mode)
    rows = rw.embedding(i, x[:, None], max_norm=9.0, mode="fill")[:, 0]
    writes = (write(x, 0, i, 9, mode="fill") for write in (rw.scatter, rw.scatter_add))
    return *(read(x, i, mode="fill") for read in reads), rows, *writes


MOSTLY_OUT_OF_RANGE = [4, -4, -5, 2**32 + 1]
FILLED = [[0, 1, 0, 0]] * 4 + [[9, 2, 3, 4], [10, 2, 3, 4]]
