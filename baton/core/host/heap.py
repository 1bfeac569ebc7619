"""Gives freed memory back to the system."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """Unless it is asked, glibc keeps freed blocks that lie between live ones. Elsewhere this does nothing."""
    if _TRIM:
        _TRIM(ctypes.c_size_t(0))
