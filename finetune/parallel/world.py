"""This process's device, and its place among the processes of a job."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, so that sums come out the same everywhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run an action on the first rank alone, and give every rank its result."""
        results = self.gather([action()] if self.is_main else [])
        return results[0][0]


def join_world(requested_device: str) -> World:
    """Pick the device, and join the job if a launcher started one."""
    device = _device(requested_device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return World(0, 1, device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    return World(dist.get_rank(), dist.get_world_size(), device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _device(requested: str) -> torch.device:
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    # MPS has no collectives.
    usable = {"cuda": torch.cuda.is_available(), "mps": alone and torch.backends.mps.is_available(), "cpu": True}
    kind = next(kind for kind in usable if usable[kind]) if requested == "auto" else requested
    if not usable[kind]:
        raise InputError(f"--device {kind} is not available to torch {torch.__version__} here. Leave out --device.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"This machine runs more processes than it has GPUs ({torch.cuda.device_count()}). Lower --nproc_per_node."
        )
    return torch.device("cuda", index)
