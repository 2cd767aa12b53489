"""Compiles the CPU's loops, once for each machine."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


@cache
def announce() -> None:
    logging.getLogger("etlcli.compiling").info("Compiling for this machine; later runs start sooner.")


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba would first load its whole compiler, and SciPy with it, which takes a third of a small run."""
        if (loaded := self._load_overload(signature, target_context)) is None:
            announce()
        return loaded


def compiled(loop: Callable[..., Any]) -> Any:
    """The loop must not allocate. Reference counting can then go, which costs two atomics for each array and call."""
    dispatcher = njit(nogil=True, error_model="numpy", _nrt=False)(loop)
    with suppress(RuntimeError):  # With no folder that can be written, each process compiles for itself.
        dispatcher._cache = _Cache(loop)
    return dispatcher
