"""Handing freed memory back to the system."""

import ctypes
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def hand_back_spare() -> None:
    """Linux's allocator keeps what each thread has freed, which adds up over many visitors."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
