"""On a card that is only detected as Blackwell, nothing but a tuned entry brings tcgen05."""

import itertools

import pytest

import rockwise as rw
from rockwise.api.matmul import _with_fields
from rockwise.base import dtypes
from rockwise.fusion.compiled_graph import tuned_or_default
from rockwise.kernels.family import Buffer
from rockwise.kernels.gemm.family import GemmFamily, GemmProblem
from rockwise.runtime.memory import HOST
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import ARCHS
from rockwise.tuning import store

FAMILY, CARD = GemmFamily(), Target(ARCHS["sm_100"], 148, "B300", ARCHS["sm_103a"])
A, B, C = (Buffer(x, (1, 4096, 4096), (0, 4096, 1), dtypes.f16, HOST, True) for x in range(3))
PROBLEM = GemmProblem(A, B, None, C, None)


def arch_of_kernel(target):
    return FAMILY.call(PROBLEM, tuned_or_default(FAMILY, PROBLEM, target), target).kernel.arch


def test_only_the_card_that_a_config_won_on_gets_it():
    default, other = itertools.islice(FAMILY.configs(PROBLEM, CARD), 2)
    assert (default.instruction, other.instruction, arch_of_kernel(CARD)) == ("auto", "tcgen05", "sm_100")
    store.add(store.Entry("B300", "sm_100", PROBLEM.key(), other, 100.0))
    assert arch_of_kernel(CARD) == "sm_103a"
    assert arch_of_kernel(CARD._replace(device="B200", specific=ARCHS["sm_100a"])) == "sm_100"
    assert rw.gemm_kernel(4096, 4096, 4096, "f16", "sm_100").config.instruction == "auto"


def test_an_entry_for_mma_sync_still_serves():
    config = rw.GemmConfig(block_m=64, block_n=64, block_k=32, threads=128, stages=3)
    store.add(store.Entry("B300", "sm_100", PROBLEM.key(), config, 100.0))
    assert tuned_or_default(FAMILY, PROBLEM, CARD) == config and arch_of_kernel(CARD) == "sm_100"


def test_the_config_of_a_call_cannot_ask_for_it():
    with pytest.raises(rw.ArgumentError, match=r"gemm_kernel\(arch='sm_103a'\)"):
        _with_fields({"instruction": "tcgen05"}, FAMILY, PROBLEM, CARD)
