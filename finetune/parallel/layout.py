"""What training needs to know of a model that is spread over ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Layout:
    name: str
    module: nn.Module  # what to call; its gradients come out summed over the ranks
    copies: int  # how many ranks hold each element of a gradient
    # Entered for all but the last micro-batch of a step, to put off communication.
    accumulating: Callable[[], AbstractContextManager[None]] = nullcontext
    needs_rehearsal: bool = False


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, sharing the tensor's memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached
