"""Tensors in files, as plans. Each is read in blocks, straight into the dtype that is wanted."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import IO

import torch
from safetensors import SafetensorError, safe_open
from torch.distributed.checkpoint.metadata import MetadataIndex

from finetune.errors import InputError, first_line
from finetune.weights.dcp_reader import DcpReader
from finetune.weights.lazy import Lazy, Plan, meta_tensor, rows_per_block


def in_files(files: Iterable[Path], dtype: torch.dtype | None) -> Plan:
    """`dtype` applies to floating-point tensors, and None keeps each one's own."""
    plan = {}
    for path in files:
        is_safetensors = path.suffix == ".safetensors"
        for name, stored in (_safetensors_metas(path) if is_safetensors else _mapped_pickle(path)).items():
            meta = _wanted(stored, dtype)
            plan[name] = Lazy(meta, partial(_read_safetensor if is_safetensors else _read_pickled, path, name, meta))
    return plan


def in_checkpoint(folder: Path, dtype: torch.dtype | None) -> Plan:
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
