"""Sums of gradients over ranks, made once a step. Weights are given by name, since FSDP and loading replace them."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from finetune.parallel.layout import local_part
from finetune.parallel.stages import Link

_BUCKET_BYTES = 2**26


def sum_over(group: dist.ProcessGroup | None, device: torch.device, model: nn.Module, names: Sequence[str]) -> None:
    for bucket in _buckets(_gradients(model, names)):
        flat = torch.cat([gradient.flatten() for gradient in bucket]).to(device)
        dist.all_reduce(flat, group=group)
        for gradient, summed in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(summed.view_as(gradient))


def sum_between_ends(link: Link, model: nn.Module, names: Sequence[str]) -> None:
    """The first stage adds and sends the sum back, so that both copies of a tied weight get the same bits."""
    for gradient in _gradients(model, names):
        total = gradient.to(link.device).contiguous()
        if link.is_first:
            of_head = torch.empty_like(total)
            dist.recv(of_head, group=link.group, group_src=link.stages - 1)
            dist.send(total.add_(of_head), group=link.group, group_dst=link.stages - 1)
        else:
            dist.send(total, group=link.group, group_dst=0)
            dist.recv(total, group=link.group, group_src=0)
        gradient.copy_(total)


def _gradients(model: nn.Module, names: Sequence[str]) -> list[torch.Tensor]:
    gradients = (model.get_parameter(name).grad for name in names)
    return [part for gradient in gradients if gradient is not None and (part := local_part(gradient)).numel()]


def _buckets(gradients: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and size + gradient.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.nbytes
    if bucket:
        yield bucket
