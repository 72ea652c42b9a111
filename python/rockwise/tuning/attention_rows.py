"""A row of an attention suite."""

from __future__ import annotations

from dataclasses import dataclass

from rockwise.base.errors import ArgumentError
from rockwise.tuning.suite_files import Column, SuiteFormat, boolean, dtype_among, one_of, positive_integer


@dataclass(frozen=True)
class AttentionRow:
    name: str
    group: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    dtype: str
    causal: bool
    direction: str

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ArgumentError(f"heads = {self.heads} is no multiple of kv_heads = {self.kv_heads}")


ATTENTION_FORMAT = SuiteFormat(
    name="attention",
    columns={
        **dict.fromkeys(("batch", "heads", "kv_heads", "queries", "keys", "head_size"), Column(positive_integer)),
        "dtype": Column(dtype_among("f16", "bf16")),
        "causal": Column(boolean),
        "direction": Column(one_of("forward", "backward"), default="forward"),
    },
    problem=AttentionRow,
)
