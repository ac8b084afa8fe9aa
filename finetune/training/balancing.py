"""The experts' load in a step, and the loss that evens it out (Switch Transformers, arXiv 2101.03961).

    loss = experts * sum over experts of (choices of it per token) * (its mean probability)

As in transformers, both factors are pooled over the layers. They are taken over the whole step and all ranks, so the
loss does not depend on how the step is cut.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from finetune.data.micro_batches import MicroBatch
from finetune.forward.base import Forward
from finetune.forward.recomputation import DrawingAgain
from finetune.model.architectures import architecture_of, text_value
from finetune.model.experts import mixtures_of
from finetune.objectives.base import Figures
from finetune.parallel.layout import Pass, Runner
from finetune.parallel.world import World


class Balancing:
    """It does nothing for a model without experts."""

    def __init__(self, forward: Forward, weight: float, world: World) -> None:
        self._forward, model = forward, forward.model
        self._mixtures, self._weight, self._world = mixtures_of(model), weight, world
        self._gives_probabilities = architecture_of(model.config.model_type).router_gives_probabilities
        # A pipeline stage may have none of them.
        own = max((mixture.experts.num_experts for mixture in self._mixtures), default=0)
        self._experts = max(world.gather_over_stages(own))
        self._layers = text_value(model.config, "num_hidden_layers")
        self._is_forward = False  # a recomputed layer is not counted again
        self._scores: Tensor | None = None
        self._is_counting = False
        self._start()

    def _start(self) -> None:
        if self._experts:
            self._choices = torch.zeros(self._layers, self._experts, dtype=torch.int32, device=self._world.device)
            self._probabilities = torch.zeros(self._experts, device=self._world.device)

    @contextmanager
    def over(
        self, batches: Sequence[MicroBatch], passes: Sequence[Pass], runner: Runner, loss_scale: Tensor | float
    ) -> Iterator[Sequence[Pass]]:
        """Yields the passes to backpropagate, whose gradients then include the loss's."""
        if not self._experts:
            yield passes
            return
        self._start()
        self._loss_scale, self._is_counting = loss_scale, True
        is_alone = len(passes) == 1 and self._world.stages == 1
        watched = [
            Pass(each.tokens, *(partial(self._watched, batch, is_alone, call) for call in each[1:]))
            for batch, each in zip(batches, passes, strict=True)
        ]
        with ExitStack() as hooks:
            for mixture in self._mixtures:
                layer = int(re.findall(r"\.(\d+)\.", mixture.path)[0])
                hooks.enter_context(mixture.called.register_forward_pre_hook(partial(self._routed, layer)))
                if self._weight and mixture.router is not None:
                    hooks.enter_context(mixture.router.register_forward_hook(self._scored))
            if self._weight and not is_alone:  # the first backward pass needs the counts of the whole step
                with torch.no_grad(), DrawingAgain(self._world.device):
                    runner.evaluate(watched)
                self._sum_over_ranks()
            yield watched
        self._sum_over_ranks()

    def figures(self) -> Callable[[], Figures]:
        """Of the latest step. The result waits for the device."""
        if not self._experts:
            return dict
        choices, loss = self._choices, (self._slopes() * self._probabilities).sum()

        def read() -> Figures:
            counts = choices.cpu().double()
            counts = counts[counts.any(1)]  # some layers may have no experts
            return {
                "busiest_expert": float((counts.amax(1) / counts.mean(1)).max()),
                "unused_experts": float((counts == 0).double().mean()),
                **({"router_loss": float(loss)} if self._weight else {}),
            }

        return read

    def _watched(self, batch: MicroBatch, is_alone: bool, call: Callable[[], Tensor]) -> Tensor:
        self._uses, self._is_forward = self._forward.uses(batch), True
        try:
            result = call()
        finally:
            self._scores, self._is_forward = None, False
        if result.requires_grad:  # in a pipeline, other micro-batches come before this one's backward pass
            result.register_hook(partial(self._resume, self._uses))
        if is_alone:
            self._sum_over_ranks()
        return result

    def _resume(self, uses: Tensor, _: Tensor) -> None:
        self._uses = uses

    @property
    def _is_watching(self) -> bool:
        """A tile's graph is made only in the backward pass."""
        return self._is_forward or self._forward.tile_in_progress is not None

    def _scored(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._is_watching:
            self._scores = (output[0] if isinstance(output, tuple) else output).flatten(0, -2)

    def _routed(self, layer: int, _: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not self._is_watching:
            return None
        (hidden, chosen, weights), scores = given, self._scores
        uses, counts = self._uses[self._forward.tile_in_progress or slice(None)], self._is_counting and self._is_forward
        if counts:
            self._choices[layer].index_add_(0, chosen.flatten(), uses[:, None].expand_as(chosen).flatten())
        if scores is None:
            return None
        probabilities = scores.detach().float()
        probabilities = probabilities if self._gives_probabilities else probabilities.softmax(-1)
        if counts:
            self._probabilities += (probabilities * uses[:, None]).sum(0)
        gradient = partial(self._gradient, probabilities, uses)
        return hidden, chosen, _WithGradient.apply(weights, scores, gradient)  # type: ignore[no-untyped-call]

    def _sum_over_ranks(self) -> None:
        if self._is_counting and self._world.size > 1:
            for sums in (self._choices, self._probabilities)[: 1 + bool(self._weight)]:
                dist.all_reduce(sums)
        self._is_counting = False

    def _slopes(self) -> Tensor:
        """Of the loss, by one token's probability for each expert. A token's probabilities add up to 1."""
        return self._choices.sum(0) * self._experts / self._probabilities.sum().clamp(min=1).square()

    def _gradient(self, probabilities: Tensor, uses: Tensor) -> Tensor:
        slopes = uses[:, None] * (self._slopes() * (self._weight * self._loss_scale))
        if self._gives_probabilities:
            return slopes
        return probabilities * (slopes - (probabilities * slopes).sum(1, keepdim=True))


class _WithGradient(torch.autograd.Function):
    """Hands `carrier` on, and gives `scores` a gradient when that gets its own. So it works on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, scores: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, ctx.gradient(), None
