"""Sharding a model with FSDP2."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from finetune.config.schema import FsdpSettings
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import mesh_shape
from finetune.parallel.world import World


def shard(model: nn.Module, blocks: list[nn.Module], fsdp: FsdpSettings, compute: torch.dtype, world: World) -> Layout:
    """Each block is gathered on its own. The rest, where tied weights lie, is one group at the root.

    Gradients are reduced after every micro-batch: keeping them whole until the last would undo the sharding.
    """
    shape = mesh_shape(fsdp, world.size)
    if shape.replicas == 1:
        mesh = init_device_mesh(world.device.type, (shape.shards,), mesh_dim_names=("shard",))
    else:
        mesh = init_device_mesh(world.device.type, tuple(shape), mesh_dim_names=("replicate", "shard"))
    pinned = fsdp.pin_memory and world.device.type == "cuda"
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if fsdp.fsdp_cpu_offload else OffloadPolicy(),
    }
    for block in blocks:
        fully_shard(block, reshard_after_forward=fsdp.reshards, **options)
    # The backward pass starts with the root's weights, so freeing them first would gain nothing.
    fully_shard(model, reshard_after_forward=False, **options)
    units: list[FSDPModule] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for unit in units:  # these make it a plain sum, and do not recurse
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    _reshard_after_inference(model, units)
    name = "FSDP" if shape.replicas == 1 else f"{shape.replicas} replicas of FSDP"
    return Layout(f"{name} over {shape.shards} process{'es' * (shape.shards > 1)}", model, shape.replicas)


def _reshard_after_inference(model: Any, units: list[FSDPModule]) -> None:
    """Without a backward pass, gathered copies would stay in place, and `parameters()` would return those."""

    def reshard(*_: Any) -> None:
        if not torch.is_grad_enabled():
            for unit in units:
                unit.reshard()

    # A peft model generates without calling its own forward.
    register_fsdp_forward_method(model, "generate")
    generate = model.generate

    @torch.no_grad()
    def generate_and_reshard(*arguments: Any, **keywords: Any) -> Any:
        try:
            return generate(*arguments, **keywords)
        finally:
            reshard()

    model.generate = generate_and_reshard
    model.register_forward_hook(reshard)
