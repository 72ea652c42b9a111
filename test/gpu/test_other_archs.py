"""The kernels of other archs than the GPU gets by default, as far as it can run them."""

import pytest

from rockwise.cli.check.cases import cases_for
from rockwise.cli.check.runner import outcomes, run_case
from rockwise.runtime.device import first_gpu, open_device
from rockwise.runtime.simulation import target_at
from rockwise.targets.archs import ARCHS, find_arch
from support.archs import sm_120_for_hopper

pytestmark = pytest.mark.gpu
PIPELINED = [x for x in cases_for(ARCHS["sm_120"], small=False) if x.title.startswith(("gemm", "scaled", "attention"))]


def check_as(name, case, monkeypatch):
    monkeypatch.setattr(open_device(first_gpu()), "arch", find_arch(name))
    target = target_at(first_gpu())
    outcome = run_case(case, target)
    assert target.arch.name == name and outcome.status == "ok", outcome.detail


@pytest.mark.parametrize("arch", ["sm_75"], indirect=True)
@pytest.mark.parametrize("case", cases_for(ARCHS["sm_75"], small=False), ids=str)
def test_the_kernels_of_sm_75(arch, case, monkeypatch):
    check_as(arch, case, monkeypatch)


@pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("case", PIPELINED, ids=str)
def test_the_pipeline_of_sm_120_built_for_hopper(arch, case, monkeypatch):
    check_as(sm_120_for_hopper(monkeypatch), case, monkeypatch)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"], indirect=True)
@pytest.mark.parametrize("case", PIPELINED, ids=str)
def test_tcgen05_on_a_card_that_has_it(arch, case):
    """In a process with a time limit, since a mistake here may hang the card."""
    (outcome,) = outcomes([case], target_at(first_gpu())._replace(arch=find_arch(arch)), 120)
    assert outcome.status == "ok", outcome.detail
