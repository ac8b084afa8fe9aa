"""In 16 bits on a CPU, oneDNN makes a kernel for each shape of product. Two caches would fill up with stale ones."""

import os

import torch

from finetune.config.schema import Settings

# The first holds the kernels, and must have room for one micro-batch's shapes. The second is cheap to fill again.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "8"}


def bound_kernel_caches(settings: Settings, compute: torch.dtype, device: torch.device) -> None:
    """They read their sizes from the environment, once, at the process's first such product."""
    is_wanted = "small_kernel_cache" not in (settings.disable_optimizations or ())
    if is_wanted and device.type == "cpu" and compute.itemsize == 2:
        for name, size in KERNEL_CACHES.items():
            os.environ.setdefault(name, size)
