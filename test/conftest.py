import functools
import gc
import os

import hypothesis
import pytest

from rockwise.runtime.device import find_gpu
from support.sweeps import SWEEP

collect_ignore = ["lit"]
gc.set_threshold(50_000)  # Compiles make millions of objects, and few of them are in cycles.

hypothesis.settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(  # pytest --hypothesis-profile=thorough
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=2000, derandomize=False
)
hypothesis.settings.load_profile("quick")


_find_gpu_once = functools.cache(find_gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _find_gpu_once() is None:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("long") and not (item.get_closest_marker("gpu") or SWEEP):
        pytest.skip("set ROCKWISE_TEST_SWEEP=1 to run it")


@pytest.fixture(autouse=True)
def _compile_in_this_process(request, monkeypatch):
    """The other cores run other tests, and a worker would not see what a test has patched."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "1")


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """Earlier files leave millions of objects in caches, which every full collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(pytestconfig, tmp_path_factory):
    """A test that patches what a trace or a pass reads needs a cache of its own, since no key shows the patch."""
    folder = tmp_path_factory.getbasetemp()
    if hasattr(pytestconfig, "workerinput"):  # The xdist workers of one run share their kernels.
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKWISE_CACHE_DIR", os.fspath(folder / "cache"))
        yield
