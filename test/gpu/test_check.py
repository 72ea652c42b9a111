import pytest

from rockwise.cli.main import main
from rockwise.runtime.device import first_gpu, open_device

pytestmark = pytest.mark.gpu


def test_every_case_of_rockwise_check_is_right(capsys):
    status, report = main(["check"]), capsys.readouterr().out
    assert status == 0 and open_device(first_gpu()).name in report and "\nPASS: " in report, report
