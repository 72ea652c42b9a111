"""What one variant's compile has made so far: in memory, and behind that in the disk cache."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rockwise.base import cache, records

_Product = TypeVar("_Product")


class NotMadeError(Exception):
    """A product was asked for that is neither in memory nor on the disk, and may not be made."""


@dataclass(frozen=True)
class Products:
    """A key covers all that its product depends on, so the products of any process can be added to `by_key`."""

    by_key: dict[str, Any] = field(default_factory=dict)
    may_make: bool = True

    def get(self, key: str, kind: type[_Product], make: Callable[[], _Product]) -> _Product:
        if (product := self.find(key, kind)) is None:
            self.add(key, product := make())
        return product

    def find(self, key: str, kind: type[_Product]) -> _Product | None:
        """None if it has to be made."""
        if key not in self.by_key and (data := cache.read(key)) is not None:
            with contextlib.suppress(ValueError):
                self.by_key[key] = records.decode(kind, json.loads(data), "entry")
        if key not in self.by_key and not self.may_make:
            raise NotMadeError(key)
        return self.by_key.get(key)

    def add(self, key: str, product: object) -> None:
        cache.write(key, json.dumps(records.encode(product)).encode())
        self.by_key[key] = product
