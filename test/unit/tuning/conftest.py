import pytest

import rockwise as rw


@pytest.fixture(autouse=True)
def store_file(tmp_path):
    rw.use_tuning_store(path := tmp_path / "store" / "tuning.json")
    yield path
    rw.use_tuning_store(None)
