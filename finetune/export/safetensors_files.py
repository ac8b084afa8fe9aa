"""Writing safetensors files one tensor at a time. The library wants all of a file's tensors in memory at once."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

from finetune.errors import InputError
from finetune.weights.lazy import Plan, rows_per_block

SHARD_BYTES = 5 * 10**9

Tensors = Iterator[tuple[str, torch.Tensor]]  # those of a plan, in its order


def write_shards(folder: Path, plan: Plan, tensors: Tensors, always_index: bool) -> None:
    shards: list[Plan] = [{}]
    size = 0
    for name, lazy in plan.items():
        if shards[-1] and size + lazy.meta.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = lazy
        size += lazy.meta.nbytes
    if len(shards) == 1 and not always_index:
        write_file(folder / "model.safetensors", plan, tensors)
        return
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        write_file(folder / file, shard, tensors)
    index = {
        "metadata": {
            "total_parameters": sum(lazy.meta.numel() for lazy in plan.values()),
            "total_size": sum(lazy.meta.nbytes for lazy in plan.values()),
        },
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def write_file(path: Path, plan: Plan, tensors: Tensors) -> None:
    """Takes as many tensors as the plan has."""
    entries, starts, end = {}, {}, 0
    # The widest dtypes come first, so that every tensor is aligned. The order of arrival leaves no trace.
    for name in sorted(plan, key=lambda name: (-plan[name].meta.element_size(), name)):
        meta = plan[name].meta
        starts[name], end = end, end + meta.nbytes
        entries[name] = {"dtype": _spelling(meta.dtype), "shape": list(meta.shape), "data_offsets": [starts[name], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in plan:
            name, tensor = next(tensors)
            file.seek(8 + len(header) + starts[name])
            for block in blocks_of(tensor):
                refuse_overflow(name, block, "Use bf16 or fp32.")
                file.write(block.view(-1).view(torch.uint8).numpy().data)
                del block
            del tensor  # before the next one is made


def blocks_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A few rows at a time, in host memory."""
    rows = torch.atleast_1d(tensor)
    return (block.cpu() for block in rows.split(rows_per_block(rows)) if block.numel())


def refuse_overflow(name: str, block: torch.Tensor, remedy: str) -> None:
    if block.dtype == torch.float16 and not torch.stack(block.aminmax()).isfinite().all():
        raise InputError(f"{name} has values that fp16 cannot hold. {remedy}")


@functools.cache
def _spelling(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"sample": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[8:])["sample"]["dtype"])
