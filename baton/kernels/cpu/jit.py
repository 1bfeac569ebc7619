"""How kernels are compiled, and where the compiled code is kept."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash

from baton.core.host.machine import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, so that plain loops vectorize. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "no_cfunc_wrapper": True}
# Left alone, numba would start threads for every array expression too.
_ONLY_PRANGE = {"comprehension": False, "reduction": False, "setitem": False, "numpy": False, "fusion": False}


def helper(function: Function) -> Function:
    """A function that only kernels call. It counts no references to arrays, for which threads would contend."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, _nrt=False, forceinline=True, **_OPTIONS)(function))


def allocating_helper(function: Function) -> Function:
    """A helper that makes an array, or is returned one."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, _nrt=True, **_OPTIONS)(function))


def kernel(*, parallel: bool) -> Callable[[Function], Function]:
    """An entry point from Python. It releases the GIL, and is compiled once for each machine."""

    def decorate(function: Function) -> Function:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
        try:
            threaded = dict(_ONLY_PRANGE) if parallel else False
            return cast(Function, numba.njit(nogil=True, cache=True, parallel=threaded, **_OPTIONS)(function))
        finally:
            numba.config.CACHE_DIR = previous

    return decorate


@functools.cache
def _cache_folder() -> str:
    # Numba notices a change only in the kernel's own file, not in a helper's, so name the folder after all of them.
    sources = [*sorted((here := Path(__file__).parent).rglob("*.py")), *sorted(here.parent.glob("*.py"))]
    digest = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources))
    root = Path(numba.config.CACHE_DIR) if numba.config.CACHE_DIR else cache_folder("kernels")
    return str(root / digest)
