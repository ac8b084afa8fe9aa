"""A pointwise region and the linear layers that read its result, as one node of the graph.

The node keeps the region's inputs alone, and sums the layers' input gradients inside their matrix products.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.kernels import Kernels
from finetune.model.lora_forward import is_plain_lora
from finetune.model.pointwise import Region


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else. Tensor parallelism adds both kinds."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_fusable(layer: Any) -> bool:
    if not is_plain_lora(layer):
        return type(layer) is nn.Linear and is_untouched(layer)
    if len(layer.active_adapters) != 1 or type(layer.lora_dropout[layer.active_adapters[0]]) is not nn.Identity:
        return False
    return type(layer.base_layer) is nn.Linear and all(map(is_untouched, layer.modules()))


def pointwise(kernels: Kernels, region: Region, first: Tensor, second: Tensor) -> Tensor:
    return project(kernels, region, first, second, [], first.dtype)[0]


def project(
    kernels: Kernels, region: Region, first: Tensor, second: Tensor, layers: Sequence[nn.Module], dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """Each fusable layer's output for the region's rows.

    The large products are added after the node is made. Recomputation stops once a layer's last node has saved its
    inputs, and so leaves out the last product, which no gradient needs.
    """
    matrices = [None if tensor is None else tensor.to(dtype) for layer in layers for tensor in _matrices(layer)]
    with torch.autocast(first.device.type, enabled=False):
        with torch.no_grad():
            rows = kernels(region.forward, first, second, *region.constants)
        outputs: tuple[Tensor, ...] = _Projected.apply(kernels, region, rows, first, second, *matrices)  # type: ignore[no-untyped-call]
        for output, (weight, bias, down, _) in zip(outputs, _by_layer(matrices), strict=False):
            if bias is None and down is None:
                torch.mm(rows, weight.detach().T, out=output.detach())
            else:
                output.detach().addmm_(rows, weight.detach().T)
    return outputs


def _matrices(layer: Any) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The weight and the bias, and the adapter's ways down and up."""
    if type(layer) is nn.Linear:
        return layer.weight, layer.bias, None, None
    [name], base = layer.active_adapters, layer.base_layer
    return base.weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


def _by_layer(values: Sequence[Any]) -> list[Sequence[Any]]:
    return [values[first : first + 4] for first in range(0, len(values), 4)]


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, region: Region, rows: Tensor, first: Tensor, second: Tensor, *matrices: Any
    ) -> tuple[Tensor, ...]:
        """The outputs hold the adapter's part and the bias, and are left empty where there is neither."""
        outputs, low_ranks = [], []
        for weight, bias, down, up in _by_layer(matrices):
            low_ranks.append(low_rank := None if down is None else rows @ down.T)
            if low_rank is not None:
                outputs.append(functional.linear(low_rank, up, bias))
            else:
                outputs.append(rows.new_empty(len(rows), len(weight)) if bias is None else bias.repeat(len(rows), 1))
        ctx.save_for_backward(first, second, *matrices, *low_ranks)
        ctx.kernels, ctx.region, ctx.count = kernels, region, len(outputs)
        return tuple(outputs or [rows.detach()])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        first, second, *saved = ctx.saved_tensors
        layers, low_ranks = _by_layer(saved[: 4 * ctx.count]), saved[4 * ctx.count :]
        wants_first, wants_second, *others = ctx.needs_input_grad[3:]
        wishes, region = _by_layer(others), ctx.region
        of_low_ranks: list[Any] = [
            None if up is None else each @ up for each, (*_, up) in zip(gradients, layers, strict=False)
        ]
        again = any(of_weight or of_down for of_weight, _, of_down, _ in wishes)

        rows: Any = None
        of_first = of_second = None
        if wants_first or wants_second:
            terms = [(each, layer[0]) for each, layer in zip(gradients, layers, strict=False)]
            terms += [(each, layer[2]) for each, layer in zip(of_low_ranks, layers, strict=True) if each is not None]
            of_rows = torch.mm(*terms[0]) if terms else gradients[0]
            for term in terms[1:]:
                of_rows.addmm_(*term)
            rows, of_first, of_second = ctx.kernels(
                region.backward, of_rows, again, wants_second, first, second, *region.constants
            )
        elif again:
            rows = ctx.kernels(region.forward, first, second, *region.constants)

        results = [None, None, None, of_first, of_second]
        for gradient, low_rank, of_low_rank, wished in zip(gradients, low_ranks, of_low_ranks, wishes, strict=False):
            results += [
                gradient.T @ rows if wished[0] else None,
                gradient.sum(0) if wished[1] else None,
                of_low_rank.T @ rows if wished[2] else None,
                (low_rank.T @ gradient).T if wished[3] else None,
            ]
        return tuple(results)
