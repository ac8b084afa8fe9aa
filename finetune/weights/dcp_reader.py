"""Reading a torch.distributed.checkpoint folder without running code from it."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from finetune.errors import InputError, first_line

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class DcpReader(dcp.FileSystemReader):
    """Offers the tensors only. DCP would unpickle any other entry without restriction."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata: Metadata = _MetadataUnpickler(file).load()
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
