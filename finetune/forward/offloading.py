"""Layers' inputs wait in host memory for the backward pass. On CUDA they travel while the next layer computes."""

import functools
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

# torch rounds each block of pinned memory up to a power of two, which would nearly double a long row's.
_PIECE_BYTES = 2**26


class HostStore:
    """For tensors that are wanted back in the reverse order."""

    def __init__(self) -> None:
        self._latest: weakref.ref[_Parked] | None = None

    def saving(self) -> AbstractContextManager[Any]:
        """What autograd saves within this goes to the host."""
        return saved_tensors_hooks(self._park, lambda fetch: fetch())

    def _park(self, tensor: Tensor) -> Any:
        if not (tensor.is_cuda and tensor.numel()):
            return functools.partial(tensor.detach().cpu().to, tensor.device)
        if before := self._latest and self._latest():
            before.leave_device()
        parked = _Parked(tensor.detach(), self._latest)
        self._latest = weakref.ref(parked)
        return parked.fetch


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Parked:
    """It holds the device's tensor until the computing stream has waited for the copy.

    With `record_stream`, a host that runs ahead of the GPU would find every layer's block still taken.
    """

    def __init__(self, tensor: Tensor, before: "weakref.ref[_Parked] | None") -> None:
        self._before, self._form = before, (tensor.shape, tensor.dtype, tensor.device)
        self._on_device: Tensor | None = tensor.contiguous()
        self._copied: Any = None
        pieces = self._device_pieces()
        self._on_host = [torch.empty(len(each), dtype=each.dtype, device="cpu", pin_memory=True) for each in pieces]
        self._copy(self._on_host, pieces)

    def _device_pieces(self) -> list[Tensor]:
        assert self._on_device is not None
        return list(self._on_device.view(-1).split(_PIECE_BYTES // self._on_device.itemsize))

    def _copy(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        device = self._form[2]
        stream = _copy_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for destination, source in zip(destinations, sources, strict=True):
                destination.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def leave_device(self) -> None:
        if self._copied is not None:
            torch.cuda.current_stream(self._form[2]).wait_event(self._copied)
        self._on_device = self._copied = None

    def _send_for(self) -> Tensor:
        if self._on_device is None:
            shape, dtype, device = self._form
            self._on_device = torch.empty(shape, dtype=dtype, device=device)
            self._copy(self._device_pieces(), self._on_host)
        return self._on_device

    def fetch(self) -> Tensor:
        tensor = self._send_for()
        self.leave_device()
        if before := self._before and self._before():
            before._send_for()  # noqa: SLF001
        return tensor

    def __del__(self) -> None:
        """After a failed pass, a copy may still be writing to a block that is about to be used again."""
        self.leave_device()
