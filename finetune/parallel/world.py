"""This process's device, its place among the processes of a job, and the device mesh."""

import atexit
import functools
import multiprocessing
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from finetune.config.schema import ParallelSettings
from finetune.config.training_settings import DistributedSettings, FsdpSettings
from finetune.errors import InputError, TrainingError
from finetune.parallel.job import job_store

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)
_LONG_ROW = 32768  # tokens


@dataclass(frozen=True)
class World:
    """Ranks count through a matrix's peers first, which talk most, then a row's, the rows' and the stages."""

    rank: int
    size: int
    device: torch.device
    group: dist.ProcessGroup | None = None  # for what the hosts tell each other; None in one process
    tensor_size: int = 1
    stages: int = 1
    context_size: int = 1
    is_patient: bool = False

    @classmethod
    def of(
        cls, rank: int, size: int, device: torch.device, group: dist.ProcessGroup | None, layout: DistributedSettings
    ) -> Self:
        return cls(rank, size, device, group, layout.tensor_parallel, layout.pipeline_parallel, layout.context_parallel)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def splits_model(self) -> bool:
        return self.tensor_size * self.stages > 1

    @property
    def stage_size(self) -> int:
        """How many ranks hold each stage."""
        return self.size // self.stages

    @property
    def leads_stage(self) -> bool:
        return self.rank % self.stage_size == 0

    @property
    def token_size(self) -> int:
        """How many ways a step's tokens are split. These ranks sum their gradients, and FSDP shards over them."""
        return self.stage_size // self.tensor_size

    @property
    def data_size(self) -> int:
        """How many ways a step's rows are split."""
        return self.token_size // self.context_size

    @property
    def data_rank(self) -> int:
        return self.rank % self.stage_size // (self.tensor_size * self.context_size)

    @property
    def data_ranks(self) -> slice:
        """One rank for each share of the rows, on the last stage, which alone knows the loss."""
        return slice(self.size - self.stage_size, None, self.tensor_size * self.context_size)

    @property
    def random_stream(self) -> int:
        """Peers share one, since they apply dropout to the same tensors."""
        return self.rank // self.tensor_size

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, so that sums come out the same everywhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def gather_over_data(self, value: T) -> list[T]:
        """One value for each share of the rows."""
        return self.gather(value)[self.data_ranks]

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """As `gather`, on the device, so that the host does not wait."""
        tensors = [torch.empty_like(tensor) for _ in range(self.size)] if self.size > 1 else [tensor]
        if self.size > 1:
            dist.all_gather(tensors, tensor)
        return torch.stack(tensors)

    def gather_over_stages(self, value: T) -> list[T]:
        return self.gather(value)[:: self.stage_size]

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result of an action. If it fails on one rank with an error of ours, all raise that error."""
        try:
            outcome: T | InputError | TrainingError = action()
        except (InputError, TrainingError) as error:
            outcome = error
        results = []
        for rank, result in enumerate(self.gather(outcome)):
            if isinstance(result, InputError | TrainingError):
                raise outcome if rank == self.rank else result  # type: ignore[misc]
            results.append(result)
        return results

    def on_main(self, action: Callable[[], T]) -> T:
        """Run an action on the first rank alone, and give every rank its result."""
        return self.on_each(lambda: [action()] if self.is_main else [])[0][0]

    def once_per_node(self, action: Callable[[], T]) -> T:
        """Run an action on the first rank of each node, which hands the result to the node's other ranks."""
        if self.size == 1:
            return action()
        nodes = self.gather((os.environ.get("GROUP_RANK"), socket.gethostname()))
        leader = nodes.index(nodes[self.rank])
        result: list[Any] = [None]
        self.on_each(lambda: result.insert(0, action()) if self.rank == leader else None)
        if self.rank != leader:
            dist.recv_object_list(result, leader, self.group)
        for rank in range(self.size):
            if self.rank == leader != rank and nodes[rank] == nodes[leader]:
                dist.send_object_list(result[:1], rank, self.group)
        shared: T = result[0]
        return shared

    def for_rows_of(self, tokens: int) -> Self:
        """A rank may wait for another's long rows for longer than torch's collectives usually do."""
        if tokens <= _LONG_ROW or self.size == 1:
            return self
        assert dist.group.WORLD
        dist.group.WORLD.set_timeout(_PATIENCE)
        return replace(self, is_patient=True)

    def timed(self, mesh: DeviceMesh) -> DeviceMesh:
        """A mesh's groups do not inherit the job's timeout."""
        for group in mesh.get_all_groups() if self.is_patient else ():
            group.set_timeout(_PATIENCE)
        return mesh

    def for_background(self) -> "World":
        """The same ranks on a group of their own, since one group's collectives cannot come from two threads."""
        return replace(self, group=_host_group("background") if self.size > 1 else None)


class PlannedWorld(World):
    """A job that is only planned. This process stands for its first rank, and has nobody to talk to."""

    def gather(self, value: T) -> list[T]:
        return [value]

    def once_per_node(self, action: Callable[[], T]) -> T:
        return action()


def join_world(requested_device: str, needs_group: bool, layout: DistributedSettings | None = None) -> World:
    """Pick the device, and join the job if a launcher started one."""
    layout = layout or DistributedSettings()
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > 1 and multiprocessing.parent_process():
        torch.set_num_threads(1)  # notebook_launcher forks, and OpenMP would wait for the parent's threads
    device = pick_device(requested_device, collectives=launched > 1 or needs_group)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if launched == 1 and not needs_group:
            return World.of(0, 1, device, None, layout)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=job_store() if launched > 1 else dist.HashStore(),
            rank=int(os.environ.get("RANK", "0")),
            world_size=launched,
        )
        atexit.register(_leave)
    if dist.get_world_size() < launched:
        raise InputError(
            "These processes were forked from one that had already trained with FSDP. Restart it, then launch."
        )
    size = dist.get_world_size()
    return World.of(dist.get_rank(), size, device, _host_group("foreground") if size > 1 else None, layout)


@functools.cache
def _host_group(purpose: str) -> dist.ProcessGroup:
    """Patient, since ranks wait here while one of them downloads or saves a large model."""
    group: dist.ProcessGroup = dist.new_group(timeout=_PATIENCE, backend="gloo", group_desc=purpose)
    dist.barrier(group)  # or the store's host could finish and exit while others still look up addresses in it
    return group


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def pick_device(requested: str, collectives: bool) -> torch.device:
    usable = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and not collectives,
        "cpu": True,
    }
    kind = next(kind for kind in usable if usable[kind]) if requested == "auto" else requested
    if not usable[kind]:
        raise InputError(f"--device {kind} is not available to this run (torch {torch.__version__}). Leave it out.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"This machine runs more processes than it has GPUs ({torch.cuda.device_count()}). Lower --nproc_per_node."
        )
    return torch.device("cuda", index)


class MeshShape(NamedTuple):
    replicas: int
    shards: int


def device_mesh(settings: ParallelSettings, world: World) -> DeviceMesh:
    """Its axes are in the order of `World`'s coordinates. Those that the layout does not use are left out."""
    shape = mesh_shape(settings.fsdp_config, world) if settings.enable_fsdp else MeshShape(world.token_size, 1)
    sizes = {"pipeline": world.stages, "replicate": shape.replicas, "shard": shape.shards, "tensor": world.tensor_size}
    used = {axis: size for axis, size in sizes.items() if size > 1 or (axis == "shard" and settings.enable_fsdp)}
    return world.timed(init_device_mesh(world.device.type, tuple(used.values()), mesh_dim_names=tuple(used)))


def mesh_shape(fsdp: FsdpSettings, world: World) -> MeshShape:
    """How FSDP arranges the ranks that split a step's tokens."""
    processes = world.token_size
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
