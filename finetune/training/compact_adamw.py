"""AdamW for weights or moments of fewer than 32 bits. The arithmetic is torch's own, in fp32, a chunk at a time.

It works on each rank's own elements, whatever their number. The 8-bit optimizers of bitsandbytes and torchao do not:
one takes no DTensor, and the other's blocks tie a checkpoint to the shard sizes that divide by them.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from finetune.parallel.layout import local_operand
from finetune.training.rounding import BLOCK, NOISE_LEVELS, BlockCode, store_rounded

MomentFormat = Literal["as_weights", "bf16", "8bit"]

# The second moment divides the update, so it never rounds to zero.
_CODES = {"exp_avg": BlockCode(torch.int8, least=0), "exp_avg_sq": BlockCode(torch.uint8, least=1)}
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**16, 2**22  # within the cache; few kernel launches


class CompactAdamW(Optimizer):
    def __init__(
        self, groups: list[dict[str, Any]], lr: float, weight_decay: float, moments: MomentFormat, seed: int
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay})
        self._moments = moments
        self._seed = seed
        self._noise_tables: dict[torch.device, torch.Tensor] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)

    @torch.no_grad()
    def plain_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """The state as torch's AdamW has it, which any layout can split."""
        state: dict[str, torch.Tensor] = self.state.get(parameter, {})
        if not state or self._moments != "8bit":
            return state
        plain = {kind: torch.empty_like(parameter, dtype=torch.float32) for kind in _CODES}
        own = _own(state)
        for kind, moment in _own(plain).items():
            for chunk in _chunks(moment):
                moment[chunk] = self._read(own, kind, chunk)
        return plain | {"step": state["step"]}

    @torch.no_grad()
    def load_plain_state(self, parameter: torch.Tensor, plain: Mapping[str, torch.Tensor]) -> None:
        self.state[parameter] = self._new_state(parameter)
        own, given = _own(self.state[parameter]), _own(plain)
        own["step"].copy_(given["step"])
        for kind in _CODES:
            for chunk in _chunks(given[kind]):
                self._write(own, kind, chunk, given[kind][chunk], noise=None)

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: Mapping[str, Any]) -> None:
        self.state[parameter] = self.state[parameter] or self._new_state(parameter)
        own, weights, gradients = _own(self.state[parameter]), _flat(parameter), local_operand(gradient).reshape(-1)
        done = int(own["step"])
        noise = self._noise(done, weights)
        for chunk in _chunks(weights):
            weight = weights[chunk].float()
            moments = {kind: self._read(own, kind, chunk) for kind in _CODES}
            adamw(
                [weight],
                [gradients[chunk].float()],
                [moments["exp_avg"]],
                [moments["exp_avg_sq"]],
                [],
                [weight.new_full((), done)],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "eps", "weight_decay")},
            )
            for_weight, *for_moments = noise[:, : len(weight)]
            store_rounded(weights[chunk], weight, for_weight)
            for (kind, moment), for_moment in zip(moments.items(), for_moments, strict=True):
                self._write(own, kind, chunk, moment, for_moment)
        own["step"].add_(1)

    def _noise(self, step: int, weights: torch.Tensor) -> torch.Tensor:
        """Three rows, as long as a chunk: one random table, shifted at random for each step.

        They depend on the seed and the step alone, so all copies of a weight round alike, and a resumed run does too.
        """
        device = weights.device
        if device not in self._noise_tables:
            generator = torch.Generator().manual_seed(self._seed)
            table = torch.randint(NOISE_LEVELS, (3, _chunk_size(device)), generator=generator, dtype=torch.int32)
            self._noise_tables[device] = table.to(device)
        shift, noise = random.Random(f"{self._seed} {step}"), self._noise_tables[device][:, : len(weights)].clone()
        for row in noise:
            row += shift.randrange(NOISE_LEVELS)
        return noise.bitwise_and_(NOISE_LEVELS - 1)

    def _new_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state, own = {"step": torch.zeros(())}, _flat(parameter)
        for kind, code in _CODES.items():
            dtype = {"as_weights": parameter.dtype, "bf16": torch.bfloat16, "8bit": code.dtype}[self._moments]
            state[kind] = torch.zeros_like(parameter, dtype=dtype)
            if self._moments == "8bit":
                state[f"{kind}_scales"] = own.new_zeros(-(-len(own) // BLOCK), dtype=torch.float32)
        return state

    def _read(self, own: Mapping[str, torch.Tensor], kind: str, chunk: slice) -> torch.Tensor:
        if self._moments == "8bit":
            return _CODES[kind].decode(own[kind][chunk], own[f"{kind}_scales"][_blocks_of(chunk)])
        return own[kind][chunk].float()

    def _write(
        self, own: Mapping[str, torch.Tensor], kind: str, chunk: slice, values: torch.Tensor, noise: torch.Tensor | None
    ) -> None:
        if self._moments == "8bit":
            own[kind][chunk], own[f"{kind}_scales"][_blocks_of(chunk)] = _CODES[kind].encode(values, noise)
        elif noise is None:
            own[kind][chunk] = values
        else:
            store_rounded(own[kind][chunk], values, noise)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, sharing the tensor's memory."""
    return local_operand(tensor).view(-1)


def _own(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {kind: _flat(tensor) for kind, tensor in state.items()}


def _chunk_size(device: torch.device) -> int:
    return _CHUNK_ON_CPU if device.type == "cpu" else _CHUNK_ON_GPU


def _chunks(flat: torch.Tensor) -> Iterator[slice]:
    size = _chunk_size(flat.device)
    return (slice(start, start + size) for start in range(0, len(flat), size))


def _blocks_of(chunk: slice) -> slice:
    return slice(chunk.start // BLOCK, chunk.stop // BLOCK)
