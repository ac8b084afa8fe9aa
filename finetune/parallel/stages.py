"""Cutting a model down to one pipeline stage.

Stand-ins without weights take the place of the other stages' modules. So layers keep their numbers, and the model's own
forward still makes the masks and positions. Called on all ranks, `generate` included, it acts as the whole model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import Cache

from finetune.errors import InputError


class Link:
    """How hidden states reach this stage and leave it: by a schedule's hand, or else by a relay through the stages."""

    def __init__(self, mesh: DeviceMesh, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.group = mesh.get_group()
        self.stage, self.stages = mesh.get_local_rank(), mesh.size()
        self.is_first, self.is_last = self.stage == 0, self.stage == self.stages - 1
        self.width, self.dtype, self.device = width, dtype, device
        self._handed: torch.Tensor | None = None
        # NCCL connects a group at its first collective, which all must join. A schedule's exchanges involve only two.
        dist.all_reduce(torch.zeros(1, device=device), group=self.group)

    @contextmanager
    def handing_in(self, stage_input: torch.Tensor) -> Iterator[None]:
        """Within this, the model starts from the input and returns the stage's output, with no communication."""
        self._handed = stage_input
        try:
            yield
        finally:
            self._handed = None

    def check_call(self) -> None:
        if self._handed is None and torch.is_grad_enabled():
            raise InputError(
                "With --pipeline_parallel, gradients cross the stages only in run.train(). "
                "Call the model on all ranks, under torch.no_grad()."
            )

    def receive(self, like: torch.Tensor) -> torch.Tensor:
        if self._handed is not None:
            return self._handed[:, : like.shape[1]]
        hidden = torch.empty(like.shape, dtype=self.dtype, device=self.device)
        dist.recv(hidden, group=self.group, group_src=self.stage - 1)
        return hidden

    def send(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._handed is None:
            dist.send(hidden.to(self.dtype).contiguous(), group=self.group, group_dst=self.stage + 1)
        return hidden

    def share_result(self, output: torch.Tensor) -> torch.Tensor:
        if self._handed is not None:
            return output
        form: list[Any] = [output.shape, output.dtype]
        dist.broadcast_object_list(form, group=self.group, group_src=self.stages - 1, device=self.device)
        result = output.contiguous() if self.is_last else output.new_empty(form[0], dtype=form[1])
        dist.broadcast(result, group=self.group, group_src=self.stages - 1)
        return result


class StandIn(nn.Module):
    """In the place of a module that another stage holds."""

    def __init__(self, act: Callable[[torch.Tensor], torch.Tensor] = lambda hidden: hidden) -> None:
        super().__init__()
        self._act = act

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        return self._act(given)


class _LayerStandIn(StandIn):
    def __init__(self, number: int, act: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__(act)
        self._number = number

    def forward(self, given: torch.Tensor, **keywords: Any) -> torch.Tensor:
        # Masks and positions follow the cache of the first layer of each kind, so every layer has to count its tokens.
        for cache in keywords.values():
            if isinstance(cache, Cache):
                marks = given.new_zeros(len(given), 1, given.shape[1], 1)
                cache.update(marks, marks, self._number)
        return self._act(given)


def layers_of_stage(layers: int, stage: int, stages: int) -> range:
    """Earlier stages take the remainder, since the last has the head."""
    each, extra = divmod(layers, stages)
    first = stage * each + min(stage, extra)
    return range(first, first + each + (stage < extra))


def keep_stage(transformer: Any, link: Link) -> None:
    decoder = transformer.model
    own = layers_of_stage(len(decoder.layers), link.stage, link.stages)
    borders = {own.start - 1: link.receive, own.stop: link.send}
    for number in range(len(decoder.layers)):
        if number not in own:
            decoder.layers[number] = _LayerStandIn(number, borders.get(number, lambda hidden: hidden))
    if not link.is_first:
        decoder.embed_tokens = StandIn(
            lambda tokens: tokens.new_zeros((), dtype=link.dtype).expand(*tokens.shape, link.width)
        )
    if not link.is_last:
        decoder.norm = StandIn()
        transformer.lm_head = StandIn(torch.clone)  # FSDP cannot hook a view
    decoder.register_forward_pre_hook(lambda *_: link.check_call())
    transformer.lm_head.register_forward_hook(lambda _, __, output: link.share_result(output))
