"""Which dtypes weights are stored and computed in."""

from dataclasses import dataclass

import torch

from finetune.config.schema import Settings
from finetune.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # the model's own; an adapter's are always fp32
    compute: torch.dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        enabled = self.compute != torch.float32
        return torch.autocast(device.type, self.compute if enabled else None, enabled=enabled)

    def describe(self) -> dict[str, str]:
        return {"weights": _NAMES[self.weights], "compute": _NAMES[self.compute]}


def choose_precision(settings: Settings, device: torch.device) -> Precision:
    requested, stored = settings.requested_precision, DTYPES.get(settings.weights_dtype)
    if settings.quantised_compute != "auto":
        requested = settings.quantised_compute
    if requested in DTYPES:
        compute = DTYPES[requested]
    elif stored in (torch.bfloat16, torch.float16):
        compute = stored
    else:
        compute = torch.bfloat16 if requested == "auto" and has_native_bf16(device) else torch.float32
    if compute == torch.bfloat16 and _is_gpu_here(device) and not torch.cuda.is_bf16_supported():
        raise InputError("This GPU cannot compute in bf16. Use --mixed_precision fp16, and leave out --model_dtype.")
    return Precision(stored or (compute if settings.use_peft else torch.float32), compute)


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return not _is_gpu_here(device) or bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _is_gpu_here(device: torch.device) -> bool:
    """A plan may be for another machine's, which is taken to be a recent one."""
    return device.type == "cuda" and torch.cuda.is_available()
