"""The one device mesh: stages, copies of a stage, shards of a copy, and the ranks that split each matrix."""

import os
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from finetune.config.schema import FsdpSettings, Settings
from finetune.errors import InputError
from finetune.parallel.world import World


class MeshShape(NamedTuple):
    replicas: int
    shards: int


def device_mesh(settings: Settings, world: World) -> DeviceMesh:
    """Its axes are in the order of `World`'s coordinates. Those that the layout does not use are left out."""
    shape = mesh_shape(settings.fsdp_config, world) if settings.enable_fsdp else MeshShape(world.data_size, 1)
    sizes = {"pipeline": world.stages, "replicate": shape.replicas, "shard": shape.shards, "tensor": world.tensor_size}
    used = {axis: size for axis, size in sizes.items() if size > 1 or (axis == "shard" and settings.enable_fsdp)}
    return init_device_mesh(world.device.type, tuple(used.values()), mesh_dim_names=tuple(used))


def mesh_shape(fsdp: FsdpSettings, world: World) -> MeshShape:
    """How FSDP arranges the data-parallel ranks."""
    processes = world.data_size
    if fsdp.strategy == "NO_SHARD":
        return MeshShape(processes, 1)
    if fsdp.strategy != "HYBRID_SHARD":
        return MeshShape(1, processes)
    replicas, shards = fsdp.replica_group_size, fsdp.sharding_group_size
    if not (replicas or shards):
        on_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size)) // world.tensor_size
        shards = min(max(on_a_node, 1), processes)
    shape = MeshShape(replicas or processes // shards, shards or processes // replicas)
    if shape.replicas * shape.shards != processes:
        sizes = ", ".join(f"{size} and {processes // size}" for size in range(1, processes + 1) if not processes % size)
        raise InputError(
            "--fsdp_config.sharding_group_size times --fsdp_config.replica_group_size must be the number of "
            f"data-parallel processes, {processes}. These would work: {sizes}."
        )
    return shape
