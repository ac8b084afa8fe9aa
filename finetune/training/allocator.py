"""Keeping freed memory in the process while training on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Setting either threshold ends glibc's own adjustment of both. These are the values that it adjusts up to.
_ORDINARY = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}
_RETAINING = {_M_MMAP_THRESHOLD: 256 << 20, _M_TRIM_THRESHOLD: -1}


@contextmanager
def memory_retained(device: torch.device) -> Iterator[None]:
    """glibc hands a step's activations back to the kernel, and the next step pays a page fault for every 4 KiB."""
    tuned_by_user = any(name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"))
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or tuned_by_user:
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in (*_ORDINARY.items(), *_RETAINING.items()):  # before 2.35, glibc refuses the larger threshold
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _ORDINARY.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
