"""Whole tensors out of shards."""

from collections.abc import Mapping
from typing import cast

import torch
from torch.distributed.tensor import DTensor

from finetune.parallel.world import World


def gather_on_main(tensors: Mapping[str, torch.Tensor], world: World) -> dict[str, torch.Tensor]:
    """All ranks call this. The first gets the tensors, those that were sharded in host memory; the others, nothing."""
    gathered = {}
    for name, tensor in tensors.items():
        whole = tensor.detach()
        if isinstance(whole, DTensor):
            whole = cast(DTensor, whole.to(world.device)).full_tensor()
            whole = whole.to("cpu", copy=True) if world.is_main else whole
        if world.is_main:
            gathered[name] = whole
    return gathered
