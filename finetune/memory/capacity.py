"""How much memory a process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from finetune.errors import InputError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def capacity(device: torch.device, processes_on_node: int) -> int:
    """What the machine has for one process, and not what is free just now, so that a resumed run chooses the same."""
    if device.type != "cpu" and not getattr(torch, device.type).is_available():
        raise InputError(f"This machine has no {device.type} device to ask for its memory. Give --device_memory.")
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_container_limits()]) // processes_on_node


def _container_limits() -> Iterator[int]:
    """Of this process's control group and of those above it, in versions 2 and 1."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no such file, or `max`
                    yield int((root / folder / name).read_text())
