"""Files hold the names of classes and fields, so a rename would lock users out of the files that they have."""

import dataclasses
import json
import typing
from pathlib import Path

from rockwise.abi.configs import SAVED_CONFIGS
from rockwise.abi.saved_kernel import SavedKernel
from rockwise.tuning import store

GEMM_CONFIG = (
    "block_m block_n block_k threads stages split_k cluster cluster_along occupancy persistent group instruction "
    "waves_m swap_operands k_pack lds_layout transposing_reads loads"
)
KERNEL_FILE = {
    "SavedKernel": "name arch signature variants",
    "Operand": "name dtype shape role contiguous_axis batch_axes",
    "SavedVariant": "name guards config description stages asm binary resources",
    "SavedIR": "stage text text_with_locations",
    "Resources": "registers spill_bytes shared_bytes",
    "LaunchDescription": "launches workspaces",
    "Workspace": "name bytes zeroed",
    "Launch": "entry grid block arguments cluster shared_bytes starts_early",
    "Pointer": "array offset",
    "Integer": "value bits",
    "TensorMap": "array dtype sizes strides box swizzle_bytes offset traversals",
    "GemmConfig": GEMM_CONFIG,
    "DepthwiseConfig": f"{GEMM_CONFIG} patch unrolled_axes",
    "FusionConfig": (
        "scheduler threads tile threads_along vector fast_axis through_lds is_looped held_trips is_split cluster "
        "occupancy"
    ),
    "SortConfig": (
        "scheduler threads tile threads_along vector fast_axis through_lds is_looped held_trips is_split cluster "
        "occupancy kept merges position_bits"
    ),
    "AttentionConfig": (
        "block_m block_n threads stages held_stages occupancy persistent peeled overlap_softmax ping_pong instruction "
        "in_chunks sums_apart held_in_registers pinned_waits"
    ),
    "AttentionBackwardConfig": "dq dk_dv",
}


def records_in(*kinds):
    """The fields of each dataclass that these types reach, by its name."""
    found = {}
    for kind in kinds:
        if dataclasses.is_dataclass(kind):
            found[kind.__name__] = {field.name for field in dataclasses.fields(kind)}
            found |= records_in(*typing.get_type_hints(kind).values())
        else:
            found |= records_in(*typing.get_args(kind))
    return found


def test_names_in_a_kernel_file():
    pinned = {name: set(fields.split()) for name, fields in KERNEL_FILE.items()}
    assert records_in(SavedKernel, *SAVED_CONFIGS.values()) == pinned


def test_names_in_a_tuning_store(tmp_path):
    """A store holds no names of classes."""
    entry = store.read(Path(__file__).parents[2] / "data" / "tuning_store_v1.json")[0]
    store.use_tuning_store(path := tmp_path / "tuning.json")
    try:
        store.add(entry)
    finally:
        store.use_tuning_store(None)
    content = json.loads(path.read_text())
    [item] = content["gemm"]
    assert set(content) == {"format", "version", "gemm"}
    assert set(item) == {"device", "arch", "problem", "config", "microseconds"}
    assert set(item["problem"]) == {"batch", "m", "n", "k", "dtype", "out_dtype", "a_layout", "b_layout", "precision"}
    assert set(item["config"]) == set(GEMM_CONFIG.split())
