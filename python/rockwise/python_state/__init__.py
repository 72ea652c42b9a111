"""The Python state that a traced function may have read. A trace holds only while that state stays the same."""

from rockwise.python_state.names import global_named_like, importable_name, mentions_in
from rockwise.python_state.snapshot import Snapshot
from rockwise.python_state.walk import Root

__all__ = ["Root", "Snapshot", "global_named_like", "importable_name", "mentions_in"]
