"""How many ranks share one copy of the model, and how many copies there are."""

import os
from typing import NamedTuple

from finetune.config.schema import FsdpSettings
from finetune.errors import InputError


class MeshShape(NamedTuple):
    replicas: int
    shards: int


def mesh_shape(fsdp: FsdpSettings, processes: int) -> MeshShape:
    if fsdp.strategy == "NO_SHARD":
        return MeshShape(processes, 1)
    if fsdp.strategy != "HYBRID_SHARD":
        return MeshShape(1, processes)
    replicas, shards = fsdp.replica_group_size, fsdp.sharding_group_size
    if not (replicas or shards):
        shards = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    shape = MeshShape(replicas or processes // shards, shards or processes // replicas)
    if shape.replicas * shape.shards != processes:
        sizes = ", ".join(f"{size} and {processes // size}" for size in range(1, processes + 1) if not processes % size)
        raise InputError(
            "--fsdp_config.sharding_group_size times --fsdp_config.replica_group_size must be the number of "
            f"processes, {processes}. These would work: {sizes}."
        )
    return shape
