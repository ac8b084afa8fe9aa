"""Data parallelism with a whole model on every rank."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from finetune.parallel.layout import Layout
from finetune.parallel.world import World


def replicate(model: nn.Module, world: World) -> Layout:
    if world.size == 1:
        return Layout("one process", model, copies=1)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return Layout(f"DDP on {world.size} processes", wrapped, world.size, wrapped.no_sync)
