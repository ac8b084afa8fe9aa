"""Reading tensors from safetensors files and distributed checkpoints: whole, lazily, or one rank's slice."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.tensor import DTensor
from transformers.utils.hub import cached_file

from finetune.errors import InputError, first_line
from finetune.parallel.layout import local_part
from finetune.private_apis import MetadataUnpickler, local_shape_and_offset, optional_file
from finetune.weights.lazy import Lazy, LazyTensors, meta_tensor, rows_per_block

_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 4096


class DcpReader(dcp.FileSystemReader):
    """Offers the tensors only. DCP would unpickle any other entry without restriction."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata: Metadata = MetadataUnpickler(file).load()
            entries = self._metadata.state_dict_metadata
            self.tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        except Exception as error:  # a damaged pickle can fail in any way
            raise InputError(
                f"Cannot read {folder / '.metadata'}: {first_line(error)}. Use an intact checkpoint that you trust."
            ) from error
        self._metadata.state_dict_metadata = dict(self.tensors)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._metadata

    def load_into(self, targets: dict[str, torch.Tensor]) -> None:
        """Each rank reads its own parts of these tensors, and waits for no other."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(targets, storage_reader=self, no_dist=True)
        except dcp.CheckpointException as failure:
            cause = next(iter(failure.failures.values()))[0]
            raise InputError(f"Cannot load {self.path}: {first_line(cause)}. Use an intact checkpoint.") from failure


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
    sizes, offsets = local_shape_and_offset(tensor)
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def assign(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a tensor, sharded or not, the values of a whole one."""
    local_part(target).copy_(whole[local_region(target)])


def weight_files(model: str, revision: str | None = None) -> list[Path]:
    """The weight files of a folder or a Hub model, downloaded if need be. Safetensors are preferred."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := optional_file(model, name, revision):
            return [Path(single)]
        if index := optional_file(model, f"{name}.index.json", revision):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return [Path(str(cached_file(model, shard, revision=revision))) for shard in shards]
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


def in_files(files: Iterable[Path], dtype: torch.dtype | None) -> LazyTensors:
    """`dtype` applies to floating-point tensors, and None keeps each one's own."""
    plan = {}
    for path in files:
        is_safetensors = path.suffix == ".safetensors"
        for name, stored in (_safetensors_metas(path) if is_safetensors else _mapped_pickle(path)).items():
            meta = _wanted(stored, dtype)
            plan[name] = Lazy(meta, partial(_read_safetensor if is_safetensors else _read_pickled, path, name, meta))
    return plan


def in_checkpoint(folder: Path, dtype: torch.dtype | None) -> LazyTensors:
    reader = _ChunkReader(folder)
    metas = {key: _wanted(meta_tensor(e.size, e.properties.dtype), dtype) for key, e in reader.tensors.items()}
    return {key: Lazy(meta, partial(reader.whole, key, meta)) for key, meta in metas.items()}


def _wanted(stored: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return meta_tensor(stored.shape, dtype if dtype and stored.is_floating_point() else stored.dtype)


def _safetensors_metas(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).to("meta") for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Use an intact copy.") from error


def _read_safetensor(path: Path, name: str, meta: torch.Tensor) -> torch.Tensor:
    whole = torch.empty_like(meta, device="cpu")
    rows, step = torch.atleast_1d(whole), rows_per_block(whole)
    for start in range(0, len(rows), step):
        # Opened for each block, so that the pages read so far do not stay mapped.
        with safe_open(path, "pt") as file:
            rows[start : start + step] = torch.atleast_1d(file.get_tensor(name))[start : start + step]
    return whole


def _mapped_pickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
    except Exception as error:  # a damaged pickle can fail in any way
        raise InputError(f"Cannot read {path}: {first_line(error)}. Use an intact copy.") from error


def _read_pickled(path: Path, name: str, meta: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(meta, device="cpu").copy_(_mapped_pickle(path)[name])


class _ChunkReader(DcpReader):
    """DCP's own loading holds a shard beside the tensor that it fills, which doubles the memory of an export."""

    def whole(self, key: str, meta: torch.Tensor) -> torch.Tensor:
        whole, chunks = torch.empty_like(meta, device="cpu"), self.tensors[key].chunks
        if sum(math.prod(chunk.sizes) for chunk in chunks) != whole.numel():
            raise InputError(f"{self.path} holds only a part of {key}. Use an intact checkpoint.")
        for chunk in (chunk for chunk in chunks if math.prod(chunk.sizes)):
            place = whole[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))]
            entry = self.read_metadata().storage_data[MetadataIndex(key, chunk.offsets)]
            with Path(self.path, entry.relative_path).open("rb") as file:
                saved = self._slice_file(file, entry)
                stored = torch.load(saved, map_location="meta", weights_only=True)
                start = getattr(stored.untyped_storage(), "_checkpoint_offset", None)
                if start is not None and stored.is_contiguous():
                    file.seek(entry.offset + start + stored.storage_offset() * stored.element_size())
                    _fill(torch.atleast_1d(place), file, stored.dtype)
                else:
                    saved.seek(0)
                    place.copy_(torch.load(saved, map_location="cpu", weights_only=True))
        return whole


def _fill(place: torch.Tensor, file: IO[bytes], dtype: torch.dtype) -> None:
    for rows in place.split(rows_per_block(place)):
        content = bytearray(file.read(rows.numel() * dtype.itemsize))
        rows.copy_(torch.frombuffer(content, dtype=dtype).view(rows.shape))
