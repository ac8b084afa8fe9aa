"""Differentiable collectives among the ranks that split a matrix. Each of them computes the same, whole loss."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor


@dataclass(frozen=True)
class Peers:
    mesh: DeviceMesh

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank()

    @property
    def size(self) -> int:
        return self.mesh.size()

    def span(self, length: int) -> range:
        """This rank's part of an axis, as DTensor cuts it: the last ranks get what is left."""
        widest = -(-length // self.size)
        return range(length)[widest * self.rank : widest * (self.rank + 1)]

    def split(self, parameter: torch.Tensor, axis: int) -> nn.Parameter:
        part = distribute_tensor(parameter.detach(), self.mesh, [Shard(axis)], src_data_rank=None)
        return nn.Parameter(part, parameter.requires_grad)

    def fan_out(self, whole: torch.Tensor) -> torch.Tensor:
        """Marks an input from which each rank computes a part, so that its gradient is the sum of theirs."""
        return cast(torch.Tensor, _FanOut.apply(whole, self))  # type: ignore[no-untyped-call]

    def sum(self, term: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, _Sum.apply(term, self))  # type: ignore[no-untyped-call]

    def concatenate(self, part: torch.Tensor, length: int) -> torch.Tensor:
        """Along the last axis, whose whole length is given."""
        return cast(torch.Tensor, _Concatenate.apply(part, self, length))  # type: ignore[no-untyped-call]


def _summed(term: torch.Tensor, peers: Peers) -> torch.Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=peers.mesh.get_group())
    return total


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, peers: Peers) -> torch.Tensor:
        ctx.peers = peers
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(gradient, ctx.peers), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, peers: Peers) -> torch.Tensor:
        return _summed(term, peers)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, peers: Peers, length: int) -> torch.Tensor:
        ctx.span = peers.span(length)
        widest = -(-length // peers.size)
        padded = nn.functional.pad(part, (0, widest - part.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in range(peers.size)]
        dist.all_gather(parts, padded, group=peers.mesh.get_group())
        return torch.cat([each[..., : max(length - widest * rank, 0)] for rank, each in enumerate(parts)], dim=-1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient[..., ctx.span.start : ctx.span.stop], None, None
