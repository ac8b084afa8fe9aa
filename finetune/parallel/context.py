"""Context parallelism's collectives: the ranks that split a micro-batch's tokens exchange keys and values.

Each gathers all keys, as in Llama 3's training (arXiv 2407.21783). So the number of heads does not matter.
"""

import functools
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from finetune.parallel.tensor import TensorGroup
from finetune.parallel.world import World


@dataclass(frozen=True)
class ContextGroup(TensorGroup):
    def gather(self, rows: Tensor, places: Tensor) -> Tensor:
        """All ranks' rows, of which they have equally many. `places` says where each goes, in the ranks' order."""
        return cast(Tensor, _Gathered.apply(rows, places, self))  # type: ignore[no-untyped-call]


def context_group(world: World) -> ContextGroup | None:
    if world.context_size == 1:
        return None
    mesh = _mesh(world.device.type, world.size, world.context_size, world.tensor_size)
    return ContextGroup(world.timed(mesh)["context"])


@functools.cache
def _mesh(device_type: str, size: int, context_size: int, tensor_size: int) -> DeviceMesh:
    """A view of the device mesh in which the axes that sum the gradients are cut into data and context."""
    shape = size // (context_size * tensor_size), context_size, tensor_size
    return init_device_mesh(device_type, shape, mesh_dim_names=("data", "context", "tensor"))


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, group: ContextGroup) -> Tensor:
        ctx.places, ctx.group = places, group
        by_rank = rows.new_empty(len(places), *rows.shape[1:])
        dist.all_gather(list(by_rank.chunk(group.size)), rows.contiguous(), group.mesh.get_group())
        return torch.empty_like(by_rank).index_copy_(0, places, by_rank)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """A reduce-scatter whose terms travel in their own dtype, and are added in fp32."""
        by_rank = gradient.index_select(0, ctx.places)
        terms = torch.empty_like(by_rank)
        dist.all_to_all_single(terms, by_rank, group=ctx.group.mesh.get_group())
        return terms.view(ctx.group.size, -1, *terms.shape[1:]).sum(0), None, None
