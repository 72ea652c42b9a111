"""Where the IR of a traced variant comes from: this process, a worker, or the disk cache."""

from __future__ import annotations

import functools
from collections.abc import Callable

from rockwise.backend import versions
from rockwise.base import cache
from rockwise.base.pickling import fingerprint
from rockwise.compiler.compilation import Compilation
from rockwise.compiler.products import Products


class Source:
    """A function that traces a variant. One of the library reads nothing but its own arguments and our modules."""

    def __init__(self, trace: Callable[[], str], *, is_the_users: bool) -> None:
        self._trace, self._is_the_users = trace, is_the_users
        self._text: str | None = None
        self.products = Products()

    @functools.cached_property
    def key(self) -> str | None:
        """None if only this process can trace it."""
        return None if self._is_the_users else fingerprint(self._trace)

    @property
    def portable_trace(self) -> Callable[[], str] | None:
        """The function, if any process can run it."""
        return None if self.key is None else self._trace

    def build(self) -> Compilation:
        self._text = self._trace() if self.key is None else traced(self._trace, self.key, self.products)
        return Compilation(self._text, products=self.products)

    def for_a_worker(self) -> str | tuple[Callable[[], str], str]:
        """The text once there is one, or else the function and its key. With no key, `build` must have run."""
        if self._text is not None:
            return self._text
        assert self.key is not None
        return self._trace, self.key


def traced(trace: Callable[[], str], key: str, products: Products) -> str:
    key = cache.key_of(versions.COMPILER, "trace", key)
    if (text := products.find(key, str)) is None:
        text = trace()
        # Kernels are imported on first use, so after an edit this may be newer code than the key describes.
        if not versions.are_sources_edited():
            products.add(key, text)
    return text
