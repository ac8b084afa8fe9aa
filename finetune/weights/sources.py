"""Files from which each rank can read just its part of a tensor."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from transformers.utils.hub import cached_file

from finetune.parallel.layout import local_part
from finetune.weights.dcp_reader import DcpReader

_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 4096


class WeightSource(Protocol):
    shapes: Mapping[str, tuple[int, ...]]

    def load_into(self, targets: Mapping[str, torch.Tensor]) -> None: ...


class SafetensorsSource:
    def __init__(self, files: Iterable[Path]) -> None:
        self._file_of: dict[str, Path] = {}
        shapes = {}
        for path in files:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self._file_of[name] = path
                    shapes[name] = tuple(file.get_slice(name).get_shape())
        self.shapes: Mapping[str, tuple[int, ...]] = shapes

    def load_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        for name, target in targets.items():
            if local_part(target).numel():
                # Opened for each tensor, so that the pages read so far do not stay mapped.
                with safe_open(self._file_of[name], "pt") as file:
                    local_part(target).copy_(file.get_slice(name)[local_region(target)])


class DcpSource:
    def __init__(self, folder: Path) -> None:
        self._reader = DcpReader(folder)
        keys = self._reader.tensors
        self._prefix = state_dict_prefix(keys)
        self.shapes: Mapping[str, tuple[int, ...]] = {
            key.removeprefix(self._prefix): tuple(entry.size)
            for key, entry in keys.items()
            if key.startswith(self._prefix)
        }

    def load_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        self._reader.load_into({self._prefix + name: target.detach() for name, target in targets.items()})


def state_dict_prefix(keys: Iterable[str]) -> str:
    """A DCP folder holds a model's state dict either as it is or under the key `model`."""
    return "model." if any(key.startswith("model.model.") for key in keys) else ""


def local_region(tensor: torch.Tensor) -> tuple[slice, ...]:
    """Where this rank's elements lie in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(None) for _ in tensor.shape)
    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def assign(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a tensor, sharded or not, the values of a whole one."""
    local_part(target).copy_(whole[local_region(target)])


def weight_files(model: str) -> list[Path]:
    """The weight files of a folder or a Hub model, downloaded if need be. Safetensors are preferred."""

    def fetch(name: str, required: bool = False) -> str | None:
        return cached_file(model, name, _raise_exceptions_for_missing_entries=required)

    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := fetch(name):
            return [Path(single)]
        if index := fetch(f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return [Path(str(fetch(shard, required=True))) for shard in shards]
    raise FileNotFoundError("there is no model.safetensors")


def sampled_digest(files: Iterable[Path]) -> str:
    """Tells models apart, wherever they are stored, from a megabyte of each file."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLED_BLOCKS, _BLOCK_BYTES)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
