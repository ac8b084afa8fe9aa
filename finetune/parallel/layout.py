"""What training needs to know of a model that is spread over ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from finetune.parallel.world import World


class Pass(NamedTuple):
    """One micro-batch's way through this rank's part of the model."""

    tokens: int
    loss: Callable[[], torch.Tensor]
    hidden_states: Callable[[], torch.Tensor]  # called instead, on a stage that has no head


class Runner(Protocol):
    """Puts passes in order. Both methods return the summed loss, on the ranks that hold the head."""

    @property
    def passes_wanted(self) -> int:
        """How many it takes to keep every rank busy."""

    def evaluate(self, passes: Sequence[Pass]) -> float: ...

    def backpropagate(self, passes: Sequence[Pass], factor: float) -> float:
        """Also accumulate the gradients of `factor` times that loss."""


@dataclass(frozen=True)
class InTurn:
    # Entered for all but the last pass of a step, to put off communication.
    accumulating: Callable[[], AbstractContextManager[None]] = nullcontext
    passes_wanted: int = 1

    def evaluate(self, passes: Sequence[Pass]) -> float:
        return float(sum(each.loss() for each in passes))

    def backpropagate(self, passes: Sequence[Pass], factor: float) -> float:
        losses = []
        for each in passes:
            with nullcontext() if each is passes[-1] else self.accumulating():
                loss = each.loss()
                if loss.requires_grad:  # text alone reaches no weight of a vision tower
                    (loss * factor).backward()
            losses.append(loss.detach())
        return float(sum(losses))


@dataclass(frozen=True)
class Layout:
    name: str
    module: nn.Module  # what to call
    runner: Runner = field(default_factory=InTurn)
    # The sums over ranks that the backward pass leaves to be done, once a step.
    gradient_sums: Sequence[Callable[[], None]] = ()
    # A last stage's copy of a tied weight: its name here, and its name on the first stage.
    borrowed: Mapping[str, str] = field(default_factory=dict)
    needs_rehearsal: bool = False

    def backpropagate(self, passes: Sequence[Pass], factor: float) -> float:
        """As the runner's, with gradients that come out summed over the ranks."""
        loss = self.runner.backpropagate(passes, factor)
        for complete in self.gradient_sums:
            complete()
        return loss

    def gradient_norm(self, parameters: Sequence[torch.Tensor], world: World) -> float:
        """Over all ranks, with each element counted once, however many of them hold it."""
        borrowed = {self.module.get_parameter(name) for name in self.borrowed}
        gradients = [each.grad for each in parameters if each.grad is not None and each not in borrowed]
        squares = 0.0
        if gradients:  # a stage may have nothing to train
            norms = torch._foreach_norm([local_part(gradient) for gradient in gradients], dtype=torch.float32)
            for gradient, norm in zip(gradients, torch.stack(norms).tolist(), strict=True):
                squares += norm * norm * _shards(gradient)
        return math.sqrt(sum(world.gather(squares)) / world.stage_size)


def _shards(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def local_operand(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, through which gradients reach the tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, sharing the tensor's memory."""
    return local_operand(tensor.detach())
