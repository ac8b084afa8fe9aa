"""Data parallelism with a whole model on every rank."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from finetune.parallel.world import World


class Replicated:
    """`module` is what to call. Its gradients come out averaged over the ranks."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.module = model
        if world.size > 1:
            self.module = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def accumulating(self) -> AbstractContextManager[None]:
        """Keep gradients on this rank, for all but the last micro-batch of a step."""
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) else nullcontext()
