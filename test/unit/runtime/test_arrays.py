import types
import weakref

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.base.errors import ArgumentError
from rockwise.runtime import dlpack
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.memory import as_numpy

DATA = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def read(array):
    *_, (address,), (layout,) = read_arrays([array], ["x"])
    return layout, address


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("wrap", [np.asarray, Producer, OldProducer])
@pytest.mark.parametrize("view", [DATA, DATA.T, DATA[1:, ::-2], DATA[:, None, 2], DATA[:0], DATA[1, 2, ...]])
def test_views_are_read_in_place(wrap, view):
    seen = as_numpy(*read(wrap(view)))
    np.testing.assert_array_equal(seen, view, strict=True)
    assert view.size == 0 or np.shares_memory(seen, view)


@pytest.mark.parametrize("wrap", [np.asarray, Producer])
def test_read_only_arrays_are_marked(wrap):
    layout, _ = read(wrap(np.broadcast_to(DATA[0], (3, 6))))
    assert (layout.strides, layout.writable) == ((0, 1), False)


@pytest.mark.parametrize(
    "array, message",
    [
        ([1.0, 2.0], "it is a list, not an array"),
        (DATA.astype(">f4"), "other byte order"),
        (DATA.astype(np.complex64), "unknown dtype"),
        (Producer(DATA.astype(np.complex64)), "DLPack type .* is unknown"),
        (np.ma.masked_less(DATA, 0), "masked array"),
        (np.zeros(4, "u1,f4")["f1"], r"strides of \(5,\) bytes are not multiples"),
    ],
)
def test_what_cannot_be_read_is_named(array, message):
    with pytest.raises(ArgumentError, match=f"cannot use y: .*{message}"):
        read_arrays([DATA, array], ["x", "y"])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_pytorch_tensors_directly_and_through_dlpack(torch, name):
    host = (DATA * 8).astype(getattr(ml_dtypes, name, name))
    tensor = torch.from_numpy(host.astype(np.float32)).to(getattr(torch, name))[1:, ::2].T
    for array in (tensor, Producer(tensor)):
        assert as_numpy(*read(array)).tobytes() == host[1:, ::2].T.tobytes()
    layout, address = read(host)
    exported = torch.from_dlpack(dlpack.export(host, address, layout, None))
    assert (exported.dtype, exported.data_ptr()) == (getattr(torch, name), address)


def test_tensors_whose_memory_is_not_their_value_are_refused(torch):
    weight = torch.ones(2, 2, requires_grad=True)
    for tensor, message in [
        (weight, "requires grad"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, "lazily negated"),
        (torch.eye(2).to_sparse(), "not a plain strided tensor"),
        (torch.ones(2, device="meta"), "device 'meta'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            read(tensor)
    with torch.no_grad():
        assert read(weight)[1] == weight.data_ptr()


def test_memory_that_a_capsule_owns_lives_through_the_call():
    class Lazy:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            memory = np.ones(64)
            weakref.finalize(view := memory[:].view(Owner), memory.fill, np.nan)
            return view.__dlpack__(**options)

    class Owner(np.ndarray):
        pass

    assert rw.sum(Lazy()) == rw.matmul(Lazy(), Lazy()) == rw.fuse(lambda x, y: (x * y).sum())(np.ones(64), Lazy()) == 64


def test_an_export_with_the_signature_of_numpy_2_0(monkeypatch):
    """Its `__dlpack__` takes no `max_version`, as that of `OldProducer` does not."""
    layout, address = read(DATA)
    old_numpy = types.SimpleNamespace(__version__="2.0.2", asarray=lambda x: OldProducer(np.asarray(x)))
    with monkeypatch.context() as patch:
        patch.setattr(dlpack, "np", old_numpy)
        capsule = dlpack.export(DATA, address, layout, (1, 0))
    consumed = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **options: capsule))
    assert consumed.ctypes.data == address
    np.testing.assert_array_equal(consumed, DATA, strict=True)
