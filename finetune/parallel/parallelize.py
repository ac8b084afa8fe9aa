"""Laying a model out over the processes: in stages, split matrices, shards or whole copies."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from finetune.config.schema import ParallelSettings
from finetune.parallel.fsdp import shard, without_reduction
from finetune.parallel.layout import InTurn, Layout, Runner, local_part
from finetune.parallel.pipeline import Link, Pipeline, keep_stage
from finetune.parallel.tensor import split_matrices
from finetune.parallel.world import World, device_mesh
from finetune.private_apis import layer_class_names

_BUCKET_BYTES = 2**26


def parallelize(
    model: nn.Module,
    transformer: PreTrainedModel,
    settings: ParallelSettings,
    compute: torch.dtype,
    world: World,
    reduces_once: bool,
    generates_gathered: bool = False,
) -> Layout:
    """`model` is `transformer`, or peft's wrapper around it."""
    mesh = device_mesh(settings, world)
    accumulating = partial(without_reduction, model) if reduces_once else nullcontext
    runner: Runner = InTurn(accumulating)
    sums: list[Callable[[], None]] = []
    borrowed: dict[str, str] = {}
    if world.stages > 1:
        first_names = {weight: name for name, weight in model.named_parameters()}
        tied = set(transformer.get_input_embeddings().parameters())
        tied &= set(transformer.get_output_embeddings().parameters())
        # Hidden states have the dtype of the embedding, which FSDP casts and autocast does not.
        dtype = compute if settings.enable_fsdp else transformer.dtype
        link = Link(mesh["pipeline"], transformer.config.get_text_config().hidden_size, dtype, world.device)
        keep_stage(transformer, link)
        runner = Pipeline(link, accumulating)
        borrowed = {name: first_names[w] for name, w in model.named_parameters() if name != first_names[w]}
        sums.append(partial(sum_between_ends, link, model, _trained(model, tied)))
    if world.tensor_size > 1:
        whole = split_matrices(transformer, mesh["tensor"])
        sums.append(partial(sum_over, mesh.get_group("tensor"), world.device, model, _trained(model, whole)))
    if settings.enable_fsdp:
        shard(model, _blocks(transformer), settings.fsdp_config, compute, mesh, generates_gathered)
    elif world.token_size > 1:  # torch's DDP takes neither DTensors nor a pipeline's order of passes
        everything = _trained(model, set(model.parameters()))
        sums.append(partial(sum_over, mesh.get_group("replicate"), world.device, model, everything))
    return Layout(_name(mesh), model, runner, sums, borrowed)


def _trained(model: nn.Module, among: Collection[nn.Parameter]) -> list[str]:
    return [name for name, weight in model.named_parameters() if weight.requires_grad and weight in among]


def _blocks(transformer: PreTrainedModel) -> list[nn.Module]:
    """The decoder layers; and the embedding and the head, unless they are one weight or on another stage."""
    layer_classes = layer_class_names(transformer)
    layers = [module for module in transformer.modules() if type(module).__name__ in layer_classes]
    ends = [transformer.get_input_embeddings(), transformer.get_output_embeddings()]
    if set(ends[0].parameters()) & set(ends[1].parameters()):
        return layers
    return layers + [end for end in ends if list(end.parameters())]


def _name(mesh: DeviceMesh) -> str:
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
    parts = []
    if "pipeline" in sizes:
        parts.append(f"{sizes['pipeline']} pipeline stages")
    if "shard" in sizes:
        replicas = f"{sizes['replicate']} replicas of " if "replicate" in sizes else ""
        parts.append(f"{replicas}FSDP over {sizes['shard']} process{'es' * (sizes['shard'] > 1)}")
    elif "replicate" in sizes:
        parts.append(f"{sizes['replicate']} replicas")
    if "tensor" in sizes:
        parts.append(f"{sizes['tensor']}-way tensor parallelism")
    return " x ".join(parts)


def replicate(model: nn.Module, world: World, suits_ddp: bool) -> Layout:
    if world.size == 1:
        return Layout("one process", model)
    if not suits_ddp:  # torch's waits for the gradient of a weight that a step leaves out, and refuses mixed devices
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        summing = partial(sum_over, None, world.device, model, trained)
        return Layout(f"{world.size} replicas", model, gradient_sums=[summing])
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(None, _sum_over_ranks)
    # DDP regroups its sums after the first backward pass. Were that a real step, a resumed run would round otherwise.
    return Layout(f"DDP on {world.size} processes", wrapped, InTurn(wrapped.no_sync), needs_rehearsal=True)


def _sum_over_ranks(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Undoing DDP's average with a larger loss would make fp16 overflow sooner on more ranks."""
    summed: torch.futures.Future[list[torch.Tensor]] = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0])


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
