"""RMSNorm for a CPU. Autograd through the stock one keeps two fp32 copies of the input, and makes a dozen passes."""

from typing import Any

import torch
from torch import nn

# Other classes of that name differ: Gemma's adds one to its weight.
_PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


def is_plain_norm(module: nn.Module) -> bool:
    return type(module).__name__ in _PLAIN_NORMS


def norm_forward(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    if hidden.device.type != "cpu":
        output: torch.Tensor = type(module).forward(module, hidden)
    else:
        output = module.weight * _Normalise.apply(hidden, module.variance_epsilon)  # type: ignore[no-untyped-call]
    return output


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, epsilon: float) -> torch.Tensor:
        exact = hidden.to(torch.float32, copy=True)
        mean_square = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_().div_(hidden.shape[-1])
        scale = mean_square.add_(epsilon).rsqrt_()
        output = exact.mul_(scale).to(hidden.dtype)
        ctx.save_for_backward(output, scale)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        output, scale = ctx.saved_tensors
        along_output = (output_grad * output).mean(-1, keepdim=True)
        return torch.addcmul(output_grad, output, along_output, value=-1).mul_(scale.to(output.dtype)), None
