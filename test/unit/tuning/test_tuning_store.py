"""The store's file, and the calls that read it."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.main import main
from rockwise.kernels.gemm.key import GemmKey
from rockwise.targets.archs import find_arch
from rockwise.tuning import store
from rockwise.tuning.keys import KernelKey

VERSION_1 = Path(__file__).parents[2] / "data" / "tuning_store_v1.json"
HOPPER = find_arch("sm_90a")
KEY = GemmKey(1, 384, 768, 3072, "f16", "f16", "mk", "nk", None)
CONFIG = rw.GemmConfig(block_m=64, block_n=64, block_k=64, threads=128, stages=3, split_k=5, persistent=True, group=7)
ENTRY = store.Entry("Paper GPU", "sm_90a", KEY, CONFIG, 10.0)


def tuned(key=KEY, arch=HOPPER, device="Paper GPU"):
    return store.tuned_config(key, arch, device)


def test_version_1_is_read_and_written(store_file):
    store.add(ENTRY)
    assert json.loads(store_file.read_text()) == json.loads(VERSION_1.read_text())
    rw.use_tuning_store(VERSION_1)
    assert tuned() == CONFIG


def test_another_kind_of_entry_makes_it_version_2_and_loses_nothing(store_file):
    store_file.parent.mkdir()
    store_file.write_bytes(VERSION_1.read_bytes())
    entry = store.KernelEntry(
        "Paper GPU", "sm_90a", KernelKey("of a later release", "8 f16", "0"), {"tile": [1, 8]}, 2.0
    )
    for added in (entry, other := dataclasses.replace(entry, device="Another GPU", config=None), ENTRY):
        store.add(added)
        data = json.loads(store_file.read_text())
        assert data["version"] == 2 and data["gemm"] == json.loads(VERSION_1.read_text())["gemm"]
    assert store.read(store_file) == [ENTRY, entry, other] and tuned() == CONFIG


def test_every_part_of_the_key_counts():
    store.add(ENTRY)
    others = {"batch": 2, "m": 383, "n": 769, "k": 8, "dtype": "bf16", "out_dtype": "f32", "precision": "fast"}
    for name, value in (others | {"a_layout": "km", "b_layout": "kn"}).items():
        assert tuned(dataclasses.replace(KEY, **{name: value})) is None
    assert tuned(arch=find_arch("sm_80")) is None and tuned(device="Another GPU") is None


def test_an_sm_86_card_keeps_the_entries_that_name_it_sm_80():
    config = rw.GemmConfig(block_m=64, block_n=64, block_k=32, threads=128, stages=2)
    store.add(dataclasses.replace(ENTRY, arch="sm_80", config=config))
    assert tuned(arch=find_arch("sm_86")) == config and tuned(arch=find_arch("sm_86"), device="Another GPU") is None


def test_an_entry_replaces_only_its_own_kind(store_file):
    newer = dataclasses.replace(ENTRY, config=dataclasses.replace(CONFIG, group=2))
    for entry in (ENTRY, elsewhere := dataclasses.replace(ENTRY, device="Another GPU"), newer):
        store.add(entry)
        assert tuned(device=entry.device) == entry.config
    assert store.read(store_file) == [elsewhere, newer]


def test_gemm_kernel_takes_the_tuned_config_of_its_sizes(monkeypatch):
    monkeypatch.setattr(store, "find_gpu", lambda: None)
    store.add(ENTRY)
    assert rw.gemm_kernel(384, 768, 3072, b_layout="nk").config == CONFIG
    assert rw.gemm_kernel(384, 768, 3072, b_layout="nk", precision="tf32").config == CONFIG  # It means nothing for f16.
    assert rw.gemm_kernel(None, 768, 3072, b_layout="nk").config != CONFIG
    assert rw.gemm_kernel(384, 768, 3072, b_layout="nk", config={"group": 3}).config.group == 3


def edited(change):
    data = json.loads(VERSION_1.read_text())
    change(data)
    return json.dumps(data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is damaged: it is not JSON"),
        (VERSION_1.read_text()[:300], "is damaged: it is not JSON"),
        ("[1]", "its format is not 'rockwise-tuning'"),
        (edited(lambda x: x.update(version=3)), "has version 3, and this Rockwise reads only up to 2"),
        (edited(lambda x: x.update(version=2)), "the list 'kernels'"),
        (edited(lambda x: x.update(version=2, kernels=[{"problem": {}}])), r"kernels\[0\] lacks"),
        (edited(lambda x: x.update(gemm={})), "the list 'gemm'"),
        (edited(lambda x: x["gemm"].append(3)), r"gemm\[1\] lacks its problem"),
        (edited(lambda x: x["gemm"][0]["config"].update(colour=1)), "config has the unknown field 'colour'"),
        (edited(lambda x: x["gemm"][0]["config"].update(stages=0)), "stages is 0"),
        (edited(lambda x: x["gemm"][0]["problem"].update(m="384")), r"gemm\[0\].problem.m is '384'"),
    ],
    ids=range(11),
)
def test_a_bad_store_is_reported_and_never_overwritten(store_file, text, message):
    store_file.parent.mkdir()
    store_file.write_text(text)
    with pytest.warns(UserWarning, match=message):
        assert tuned() is None
    for action in (lambda: store.add(ENTRY), lambda: rw.tune("gemm"), lambda: rw.use_tuning_store(store_file)):
        with pytest.raises(rw.ArgumentError, match=message):
            action()
    assert store_file.read_text() == text


def test_a_config_that_does_not_fit_is_ignored():
    store.add(dataclasses.replace(ENTRY, config=dataclasses.replace(CONFIG, stages=99)))
    with pytest.warns(UserWarning, match="is ignored: .*bytes of LDS"):
        assert tuned() is None


def test_a_store_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    rw.use_tuning_store(tmp_path / "file" / "tuning.json")
    with pytest.raises(rw.ArgumentError, match="cannot write the tuning store"):
        rw.tune("gemm")


def test_processes_that_write_at_once_lose_nothing(store_file):
    script = f"""
import dataclasses, pathlib, sys
from rockwise.tuning import store
store.use_tuning_store({str(store_file)!r})
(entry,) = store.read(pathlib.Path({str(VERSION_1)!r}))
print(flush=True), sys.stdin.read()
for number in range(15):
    store.add(dataclasses.replace(entry, device=f"{{sys.argv[1]}} {{number}}"))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "xy"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0] and len(store.read(store_file)) == 30


def test_clearing_the_cache_keeps_the_usual_store(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path))
    rw.use_tuning_store(None)
    store.add(ENTRY)
    assert main(["cache", "clear"]) == 0
    assert store.read(tmp_path / "tuning.json") == [ENTRY]


def test_an_in_place_update_runs_once_with_an_empty_store(store_file):
    x = np.array([1, 2], np.float32)
    rw.fuse(lambda x: x.copy_(2 * x))(x)
    assert x.tolist() == [2, 4] and not store_file.exists()
