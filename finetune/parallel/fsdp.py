"""Sharding a model with FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard

from finetune.config.training_settings import FsdpSettings
from finetune.errors import InputError
from finetune.private_apis import keep_integers_uncast

_SHARDS_INTEGERS = torch.__version__ >= "2.13"


def shard(
    model: nn.Module,
    blocks: list[nn.Module],
    fsdp: FsdpSettings,
    compute: torch.dtype,
    mesh: DeviceMesh,
    generates_gathered: bool,
) -> None:
    """Each block is gathered on its own. The rest, where tied weights lie, is one group at the root."""
    pinned = fsdp.pin_memory and mesh.device_type == "cuda"
    options: dict[str, Any] = {
        "mesh": mesh[tuple(axis for axis in mesh.mesh_dim_names or () if axis in ("replicate", "shard"))],
        "shard_placement_fn": partial(_sharded_axis, mesh["shard"].size()),
        "mp_policy": MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if fsdp.fsdp_cpu_offload else OffloadPolicy(),
    }
    for block in blocks:
        fully_shard_packed(block, reshard_after_forward=fsdp.reshards, **options)
    # The backward pass starts with the root's weights, so freeing them first would gain nothing.
    fully_shard_packed(model, reshard_after_forward=False, **options)
    units: list[FSDPModule] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for unit in units:  # these make it a plain sum, and do not recurse
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    _reshard_after_inference(model, units, blocks if generates_gathered and fsdp.reshards else [])


@contextmanager
def without_reduction(model: Any) -> Iterator[None]:
    """Backward passes add to whole gradients in fp32, which the first pass after this reduces."""
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)


def _sharded_axis(shards: int, weight: nn.Parameter) -> Shard:
    """The rows, unless tensor parallelism has split those unevenly.

    DTensor would then misplace FSDP's cuts, and loading and checkpoints would go by its offsets.
    """
    if not isinstance(weight, DTensor) or weight.placements != (Shard(0),):
        return Shard(0)
    (rows, *others), peers = weight.shape, weight.device_mesh.size()
    if not rows % peers:
        return Shard(0)
    if others[0] % shards:
        sizes = ", ".join(str(size) for size in range(1, shards) if not (others[0] % size or shards % size))
        raise InputError(
            f"--tensor_parallel {peers} does not divide the vocabulary of {rows:,}, so FSDP has to shard a weight's "
            f"{others[0]} columns, which {shards} processes do not divide. Add --fsdp_config.hsdp, with one of these "
            f"as --fsdp_config.sharding_group_size: {sizes}."
        )
    return Shard(1)


def _reshard_after_inference(model: Any, units: list[FSDPModule], kept_while_generating: list[Any]) -> None:
    """Without a backward pass, gathered copies would stay in place, and `parameters()` would return those."""

    is_generating = False

    def reshard(*_: Any) -> None:
        if not (torch.is_grad_enabled() or is_generating):
            for unit in units:
                unit.reshard()

    # A peft model generates without calling its own forward.
    register_fsdp_forward_method(model, "generate")
    generate = model.generate

    @torch.no_grad()
    def generate_and_reshard(*arguments: Any, **keywords: Any) -> Any:
        nonlocal is_generating
        is_generating = True
        for block in kept_while_generating:
            block.set_reshard_after_forward(False, recurse=False)
        try:
            return generate(*arguments, **keywords)
        finally:
            for block in kept_while_generating:
                block.set_reshard_after_forward(True, recurse=False)
            is_generating = False
            reshard()

    model.generate = generate_and_reshard
    model.register_forward_hook(reshard)


def fully_shard_packed(module: nn.Module, **options: Any) -> None:
    """Older torch shards only floating-point parameters. The bytes are still empty, so they can pass as floats."""
    packed = [
        (owner, name, weight.dtype)
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if not (weight.is_floating_point() or isinstance(weight, DTensor))
    ]
    if _SHARDS_INTEGERS or not packed:
        fully_shard(module, **options)
        return
    for owner, name, _ in packed:
        _convert(owner, name, torch.float32)
    unit: Any = fully_shard(module, **options)
    for owner, name, dtype in packed:
        _convert(owner, name, dtype)
    keep_integers_uncast(unit)


def _convert(owner: nn.Module, name: str, dtype: torch.dtype) -> None:
    setattr(owner, name, nn.Parameter(owner.get_parameter(name).to(dtype), requires_grad=False))
