"""AdamW for weights or moments of fewer than 32 bits. The arithmetic is torch's own, in fp32, a chunk at a time.

Results are rounded stochastically, so that changes below their precision still count on average. It works on each
rank's own elements, whatever their number. The 8-bit optimizers of bitsandbytes and torchao do not: one takes no
DTensor, and the other's blocks tie a checkpoint to the shard sizes that divide by them.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from finetune.data.micro_batches import sent
from finetune.parallel.layout import local_operand
from finetune.private_apis import foreach_copy_

NOISE_LEVELS = 2**16  # as many as there are fp32 values from one bf16 value to the next
BLOCK = 128


def store_rounded(target: torch.Tensor, values: torch.Tensor, noise: torch.Tensor) -> None:
    """Copy fp32 values, which are used up. `noise` is int32, uniform below `NOISE_LEVELS`."""
    if target.dtype == torch.bfloat16:  # the upper half of an fp32
        values.view(torch.int32).add_(noise).bitwise_and_(-NOISE_LEVELS)
    target.copy_(values)


@dataclass(frozen=True)
class BlockCode:
    """A value is its block's largest magnitude times (code / levels) ** 4, so small values get fine steps.

    A block's largest value is kept as it is, so decoded values encode to the same codes again.
    """

    dtype: torch.dtype
    least: int  # the code of the smallest value that is not zero

    def encode(self, values: torch.Tensor, noise: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows of values as codes and scales. Without noise, the nearest codes."""
        levels, magnitudes = torch.iinfo(self.dtype).max, _blocks(values.abs())
        scales = magnitudes.amax(-1)
        codes = magnitudes.div_(scales.where(scales > 0, 1)[..., None]).flatten(-2)[..., : values.shape[-1]]
        codes.sqrt_().sqrt_().mul_(levels).add_(0.5 if noise is None else noise / NOISE_LEVELS)
        return codes.floor_().clamp_(self.least, levels).mul_(values.sign()).to(self.dtype), scales

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        # By a tensor: CUDA would multiply by a number's inverse, and the top code has to give exactly 1.
        values = codes.float().div_(scales.new_full((1,), torch.iinfo(self.dtype).max))
        values = values.square().square_().copysign_(values)
        return _blocks(values).mul_(scales[..., None]).flatten(-2)[..., : codes.shape[-1]]


def _blocks(rows: torch.Tensor) -> torch.Tensor:
    missing = -rows.shape[-1] % BLOCK
    return (functional.pad(rows, (0, missing)) if missing else rows).view(*rows.shape[:-1], -1, BLOCK)


MomentFormat = Literal["as_weights", "bf16", "8bit"]

# The second moment divides the update, so it never rounds to zero.
_CODES = {"exp_avg": BlockCode(torch.int8, least=0), "exp_avg_sq": BlockCode(torch.uint8, least=1)}
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**16, 2**22  # within the cache; few kernel launches
_SHIFTS_AHEAD = 256


class CompactAdamW(Optimizer):
    """Like torch's fused AdamW, it counts steps on the device, and changes nothing while `found_inf` holds 1."""

    found_inf: torch.Tensor | None = None

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        weight_decay: float,
        moments: MomentFormat,
        seed: int,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        # By `fused`, `load_state_dict` knows that the counts belong on the device.
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True}
        super().__init__(groups, defaults)
        self._moments = moments
        self._seed = seed
        self._noises: dict[torch.device, _Noise] = {}
        self._most_steps = 0  # no weight's count is higher

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameters in _batches(each for each in group["params"] if each.grad is not None):
                self._update(parameters, group)
        self._most_steps += 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._most_steps = max((int(state["step"]) for state in self.state.values() if state), default=0)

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
        self._most_steps = max(self._most_steps, int(own["step"]))
        for kind in _CODES:
            for chunk in _chunks(given[kind]):
                self._write(own, kind, chunk, given[kind][chunk], noise=None)

    def _update(self, parameters: Sequence[torch.Tensor], group: Mapping[str, Any]) -> None:
        """Each parameter is a row, so that many small ones share the launches of their kernels."""
        for parameter in parameters:
            self.state[parameter] = self.state[parameter] or self._new_state(parameter)
        each_own = [_own(self.state[parameter] | {"weights": parameter}) for parameter in parameters]
        rows = {kind: [own[kind] for own in each_own] for kind in each_own[0]}
        own = {kind: _stacked(tensors) for kind, tensors in rows.items()}
        gradients = _stacked([local_operand(each.grad).reshape(-1) for each in parameters if each.grad is not None])
        weights, done = own["weights"], own["step"][:, 0]
        if weights.device not in self._noises:
            self._noises[weights.device] = _Noise(self._seed, weights.device)
        noise = self._noises[weights.device].rows(done, self._most_steps, weights.shape[1])
        if self.found_inf is not None and self._moments == "8bit":
            # A skipped step writes back what it read. No noise makes that another bf16, but some makes it another code.
            noise[1:].masked_fill_(self.found_inf.bool(), NOISE_LEVELS // 2)
        for chunk in _chunks(weights):
            weight = weights[:, chunk].float()
            moments = {kind: self._read(own, kind, chunk) for kind in _CODES}
            adamw(
                list(weight),
                list(gradients[:, chunk].float()),
                list(moments["exp_avg"]),
                list(moments["exp_avg_sq"]),
                [],
                list(done.clone()),
                fused=True,
                found_inf=self.found_inf,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "eps", "weight_decay")},
            )
            for_weight, *for_moments = noise[..., : weight.shape[1]]
            store_rounded(weights[:, chunk], weight, for_weight)
            for (kind, moment), for_moment in zip(moments.items(), for_moments, strict=True):
                self._write(own, kind, chunk, moment, for_moment)
        done += 1 if self.found_inf is None else 1 - self.found_inf
        if len(parameters) > 1:
            for kind, tensors in rows.items():
                foreach_copy_(tensors, list(own[kind]))

    def _new_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        own = _flat(parameter)
        state = {"step": own.new_zeros((), dtype=torch.float32)}
        for kind, code in _CODES.items():
            dtype = {"as_weights": parameter.dtype, "bf16": torch.bfloat16, "8bit": code.dtype}[self._moments]
            state[kind] = torch.zeros_like(parameter, dtype=dtype)
            if self._moments == "8bit":
                state[f"{kind}_scales"] = own.new_zeros(-(-len(own) // BLOCK), dtype=torch.float32)
        return state

    def _read(self, own: Mapping[str, torch.Tensor], kind: str, chunk: slice) -> torch.Tensor:
        if self._moments == "8bit":
            return _CODES[kind].decode(own[kind][..., chunk], own[f"{kind}_scales"][..., _blocks_of(chunk)])
        return own[kind][..., chunk].float()

    def _write(
        self, own: Mapping[str, torch.Tensor], kind: str, chunk: slice, values: torch.Tensor, noise: torch.Tensor | None
    ) -> None:
        if self._moments == "8bit":
            codes, scales = _CODES[kind].encode(values, noise)
            own[kind][..., chunk], own[f"{kind}_scales"][..., _blocks_of(chunk)] = codes, scales
        elif noise is None:
            own[kind][..., chunk] = values
        else:
            store_rounded(own[kind][..., chunk], values, noise)


class _Noise:
    """One random table, shifted at random for each step.

    It depends on the seed and the step alone, so all copies of a weight round alike, and a resumed run does too.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        generator = torch.Generator().manual_seed(seed)
        table = torch.randint(NOISE_LEVELS, (3, 1, _chunk_size(device)), generator=generator, dtype=torch.int32)
        self._table = sent(table, device)
        self._shifts = self._table.new_empty(3, 0)  # by step, since only the device knows which steps were skipped

    def rows(self, steps: torch.Tensor, most_steps: int, length: int) -> torch.Tensor:
        """[3, steps, length], or as long as a chunk."""
        if (known := self._shifts.shape[1]) <= most_steps:
            streams = (random.Random(f"{self._seed} {step}") for step in range(known, most_steps + _SHIFTS_AHEAD))
            more = torch.tensor([[each.randrange(NOISE_LEVELS) for _ in range(3)] for each in streams])
            self._shifts = torch.cat([self._shifts, sent(more.int(), steps.device).T], 1)
        shifts = self._shifts.index_select(1, steps.long())
        return (self._table[..., :length] + shifts[..., None]).bitwise_and_(NOISE_LEVELS - 1)


def _batches(parameters: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Parameters of one size and dtype, as many as fit into a chunk, or one."""
    alike: dict[tuple[int, torch.dtype, torch.device], list[torch.Tensor]] = {}
    for parameter in parameters:
        own = local_operand(parameter)
        alike.setdefault((own.numel(), own.dtype, own.device), []).append(parameter)
    for (size, _, device), each in alike.items():
        count = max(_chunk_size(device) // max(size, 1), 1)
        yield from (each[start : start + count] for start in range(0, len(each), count))


def _stacked(rows: list[torch.Tensor]) -> torch.Tensor:
    """A single row, which may be very long, is not copied."""
    return torch.stack(rows) if len(rows) > 1 else rows[0][None]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, sharing the tensor's memory."""
    return local_operand(tensor).view(-1)


def _own(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {kind: _flat(tensor) for kind, tensor in state.items()}


def _chunk_size(device: torch.device) -> int:
    return _CHUNK_ON_CPU if device.type == "cpu" else _CHUNK_ON_GPU


def _chunks(rows: torch.Tensor) -> Iterator[slice]:
    size = _chunk_size(rows.device)
    return (slice(start, start + size) for start in range(0, rows.shape[-1], size))


def _blocks_of(chunk: slice) -> slice:
    return slice(chunk.start // BLOCK, chunk.stop // BLOCK)
