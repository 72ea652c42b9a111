"""The tuner, with real workers, graphs and events."""

import subprocess
import sys

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.main import main
from rockwise.runtime.program import Program
from rockwise.tuning import store, tuner
from support.products import assert_is_product, operand, poisoned
from support.programs import first_kernel_of

pytestmark = pytest.mark.gpu
QUICKLY = {"candidates": 6, "seconds": 0.2}


@pytest.fixture(autouse=True)
def store_file(tmp_path):
    rw.use_tuning_store(path := tmp_path / "tuning.json")
    yield path
    rw.use_tuning_store(None)


def test_arrays_are_left_alone_and_later_calls_use_the_winner(torch, arch, store_file, monkeypatch):
    a, b = operand(torch, (384, 3072), torch.float16), operand(torch, (3072, 768), torch.float16, transposed=True)
    c, _ = poisoned(torch, (384, 768), torch.float16)
    rw.matmul(a, b)  # Its plan has to be forgotten.
    before, state = (a.clone(), b.clone()), torch.cuda.get_rng_state()
    (result,) = rw.tune(a, b, out=c, **QUICKLY)
    assert torch.equal(a, before[0]) and torch.equal(b, before[1]) and c.isnan().all()
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert len(result.candidates) == 6 and all(x.microseconds for x in result.candidates), result
    assert result.winner.microseconds <= result.default.microseconds

    (entry,), configs, launch = store.read(store_file), [], Program.launch
    monkeypatch.setattr(
        Program, "launch", lambda x, *rest: configs.append(first_kernel_of(x).config) or launch(x, *rest)
    )
    assert_is_product(rw.matmul(a, b, out=c), a, b)
    assert configs == [entry.config] == [result.winner.config]
    assert rw.gemm_kernel(384, 768, 3072, "f16", arch, b_layout="nk").config == entry.config


def test_the_command_on_each_kind_of_problem(torch, tmp_path, store_file, capsys):
    lines = [
        "-t bf16 -m 16 -n 4096 -k 4096 -transB=true",
        "-t f16 -m 1 -n 1024 -k 1024",
        "-t f16 -out_datatype f32 -g 3 -m 333 -n 335 -k 337 -transA=true",
        "-t i8 -m 512 -n 512 -k 512",
        "-t f32 -m 256 -n 256 -k 256",
    ]
    (tmp_path / "flags.txt").write_text("\n".join(lines))
    status = main(["tune", str(tmp_path / "flags.txt"), "--candidates", "6", "--seconds", "0.2"])
    output = capsys.readouterr().out
    assert status == 0 and "did not compile" not in output and "failed" not in output, output
    assert len(store.read(store_file)) == len(lines)


def test_cupy_arrays(torch, cupy):
    a = cupy.ones((256, 256), np.float16)
    assert rw.tune(a, a, candidates=2, seconds=0.1)[0].winner is not None
    assert (rw.matmul(a, a).get() == 256).all()


def test_a_script_needs_no_main_guard(torch, tmp_path, store_file):
    (tmp_path / "shapes.csv").write_text("m,n,k,dtype\n256,256,256,f16\n")
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path[:] = {sys.path!r}\n"
        "import rockwise as rw\n"
        f"rw.use_tuning_store({str(store_file)!r})\n"
        f"print(len(rw.tune({str(tmp_path / 'shapes.csv')!r}, candidates=2, seconds=0.1)))\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "1\n"
    assert len(store.read(store_file)) == 1


def test_a_fused_function(torch, store_file):
    def function(x, w, table, indices, q):
        return rw.gelu(x @ w), rw.softmax(x, -1), rw.take(table, indices - 5, axis=0) * 2, rw.attention(q, q, q)

    shapes = (512, 256), (256, 1024), (100, 512), (2, 4, 256, 64)
    x, w, table, q = (torch.randn(shape, dtype=torch.float16, device="cuda") / 4 for shape in shapes)
    indices, fused = torch.randint(5, 105, (300,), device="cuda"), rw.fuse(function)
    state = torch.cuda.get_rng_state()
    results = fused.tune(x, w, table, indices, q, candidates=3, seconds=0.05)
    assert not [(x.problem, y) for x in results for y in x.candidates if y.microseconds is None]
    assert {x.problem.family for x in results} == {
        "matmul",
        "pointwise",
        "reduction",
        "attention",
    }
    assert len(store.read(store_file)) == len(results) == 4 and torch.equal(state, torch.cuda.get_rng_state())
    functions, wide = torch.nn.functional, q.double()
    expected = functions.gelu(x.double() @ w.double()), x.double().softmax(-1), table[indices - 5].double() * 2
    expected += (functions.scaled_dot_product_attention(wide, wide, wide),)
    for result, wanted in zip(fused(x, w, table, indices, q), expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-2, atol=1e-2 * wanted.abs().mean().item())


def test_matmuls_that_lie_side_by_side_or_reduce(torch, store_file):
    def function(x, q, k, y, w):
        return x @ q, x @ k, rw.max(y @ w, 0)

    shapes = (16, 512), (512, 1024), (512, 256), (2048, 64), (64, 1024)
    x, q, k, y, w = arrays = [operand(torch, shape, torch.float16) for shape in shapes]
    fused = rw.fuse(function)
    results = fused.tune(*arrays, candidates=3, seconds=0.05)
    assert len(results) == 2 and all(each.microseconds for result in results for each in result.candidates), results
    expected = x.double() @ q.double(), x.double() @ k.double(), (y.double() @ w.double()).amax(0)
    assert all(torch.equal(ours, exact.half()) for ours, exact in zip(fused(*arrays), expected, strict=True))


def test_max_autotune(torch, store_file, monkeypatch):
    def function(x, w):
        return torch.softmax(x @ w, -1)

    monkeypatch.setattr(tuner, "_QUICK_CANDIDATES", 3)
    results, search = [], tuner.search
    monkeypatch.setattr(tuner, "search", lambda *x: results.append(search(*x)) or results[-1])
    x, w = (torch.randn(256, 256, dtype=torch.float16, device="cuda").div(4).requires_grad_() for _ in range(2))
    grad, state = torch.randn_like(x), torch.cuda.get_rng_state()
    compiled, counts = torch.compile(function, backend="rockwise", mode="max-autotune"), []
    wide = [each.detach().double().requires_grad_() for each in (x, w)]
    expected = (y := function(*wide), *torch.autograd.grad(y, wide, grad.double()))
    for _ in range(2):
        got = (y := compiled(x, w), *torch.autograd.grad(y, (x, w), grad))
        counts.append(len(results))
        for result, wanted in zip(got, expected, strict=True):
            torch.testing.assert_close(result.double(), wanted, rtol=2e-2, atol=2e-2 * wanted.abs().mean().item())
    assert counts[0] == counts[1] == len(store.read(store_file)) >= 4
    assert not [x for candidates in results for x in candidates if x.microseconds is None]
    assert torch.equal(state, torch.cuda.get_rng_state())
