"""Threads, forks and running out of memory."""

import functools

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from support.processes import at_once, in_fork, in_new_process

pytestmark = pytest.mark.gpu
IMPOSSIBLE = 1 << 40  # Elements. Other tests share the card, so none may fill it.


def random(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def check_product(seed, m=136, n=200, k=64):
    a, b = random(seed, m, k), random(seed + 100, k, n)
    on_gpu = [rw.to_device(x.astype(np.float16)) for x in (a, b, np.full((m, n), np.nan))]
    for _ in range(20):
        rw.matmul(*on_gpu[:2], out=on_gpu[2])
    np.testing.assert_array_equal(on_gpu[2].numpy(), (a @ b).astype(np.float16))


def check_split_sum(seed):
    """It takes a workspace."""
    x = rw.to_device(host := random(seed, 2, 1 << 18))
    np.testing.assert_array_equal([rw.sum(x, axis=1).numpy() for _ in range(20)], [host.sum(1)] * 20)


def first_calls_then_warm_ones():
    jobs = [check_product, check_split_sum, functools.partial(check_product, m=8, n=64, k=4096)] * 3
    for first_seed in (0, 10):
        at_once(*(functools.partial(job, seed) for seed, job in enumerate(jobs, first_seed)))


def test_threads_open_the_gpu_compile_and_launch_at_once():
    in_new_process(first_calls_then_warm_ones)


def test_threads_on_streams_of_their_own(torch):
    total = rw.fuse(lambda x: (x * 2).sum(1))

    def job(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.from_numpy(host := random(seed, 2, 1 << 18)).cuda()
            np.testing.assert_array_equal(torch.stack([total(x) for _ in range(50)]).cpu(), [2 * host.sum(1)] * 50)

    at_once(*(functools.partial(job, seed) for seed in range(6)))


def forks_before_and_after_the_first_use():
    in_fork(lambda: check_product(0))
    a, c = rw.to_device(np.ones((64, 64), np.float16)), rw.to_device(np.zeros((64, 64), np.float16))
    rw.matmul(a, a, out=c)

    def child():
        for call in (lambda: rw.matmul(a, a, out=c), c.numpy, lambda: rw.to_device(np.ones(3))):
            with pytest.raises(rw.DeviceError, match="forked from one that used it"):
                call()
        np.testing.assert_array_equal(rw.sum(x := random(1, 3, 8), axis=1), x.sum(1))

    in_fork(child)
    check_product(2)


def test_a_child_has_the_gpu_only_if_its_parent_has_not_used_it():
    in_new_process(forks_before_and_after_the_first_use)


def forks_after_pytorch():
    import torch

    x, y = (torch.ones(64, 64, dtype=torch.float16, device="cuda") for _ in range(2))

    def child():
        for call in (lambda: rw.to_device(np.ones(3)), lambda: rw.matmul(x, x, out=y)):
            with pytest.raises(rw.DeviceError, match="forked from one that used CUDA"):
                call()

    in_fork(child)


def test_a_child_of_a_parent_that_used_the_gpu_through_pytorch(torch):
    in_new_process(forks_after_pytorch)


def test_no_room_for_a_copy_or_an_output():
    with pytest.raises(rw.DeviceError, match=f"cannot allocate {4 * IMPOSSIBLE} bytes.*(?i:out_?of_?memory)"):
        rw.to_device(np.broadcast_to(np.float32(1), IMPOSSIBLE))
    check_product(0)
    column = rw.to_device(np.ones((1 << 20, 8), np.float16))
    with pytest.raises(rw.DeviceError, match=f"cannot allocate {2 * IMPOSSIBLE} bytes"):
        rw.matmul(column, rw.to_device(np.ones((8, 1 << 20), np.float16)))
    check_product(1)


def test_no_room_for_an_output_of_pytorch(torch):
    x = torch.ones((1 << 20, 8), dtype=torch.float16, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        rw.matmul(x, x.T)
    assert (rw.matmul(x[:64], x[:64].T) == 8).all()


@pytest.mark.parametrize("library", ["rockwise", "torch"])
def test_no_room_for_a_workspace(library, arch, request):
    @rw.kernel(threads=64, arch=arch)
    def double(x: rl.Input("f32", "n"), y: rl.Output("f32", "n")):
        rl.store(rl.load(x.tile((0,), (64,))) * 2, y.tile((0,), (64,)))

    workspace = f'rock.workspaces = [{{name = "w", bytes = "n // 64 * {IMPOSSIBLE} + 1"}}], rock.arch'
    kernel, host = rw.compile_mlir(double.ir().replace("rock.arch", workspace)), random(0, 64)
    torch = request.getfixturevalue("torch") if library == "torch" else None
    copy = (lambda x: torch.from_numpy(x).cuda()) if torch else rw.to_device
    with pytest.raises(rw.DeviceError, match=f"{IMPOSSIBLE + 256} bytes"):
        kernel(copy(host))
    result = kernel(copy(host[:32]))
    np.testing.assert_array_equal((result.cpu() if torch else result).numpy(), 2 * host[:32])
