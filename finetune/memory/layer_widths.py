"""How wide the parts of each decoder layer are, which decides what it keeps of a token."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from finetune.forward.mixers import mixers_of
from finetune.forward.parts import Attention, Parts, parts_of
from finetune.model.architectures import layers_of, text_value
from finetune.model.experts import mixtures_of
from finetune.model.loading import quiet_transformers

_TRACED_TOKENS = 128
_UNTRACED_MIXER = 24  # times the hidden size


class Heads(NamedTuple):
    number: int = 0
    query: int = 0  # the width of all
    key: int = 0
    window: int = 0  # 0 if there is none
    normed: int = 0  # the width of what its norms read
    others: int = 0  # what an attention keeps beyond the plain one's, such as a gate
    is_capped: bool = False
    has_sinks: bool = False

    @property
    def size(self) -> int:
        return self.query // max(self.number, 1)


class Experts(NamedTuple):
    number: int = 0
    chosen: int = 0  # by each token
    width: int = 0  # of the first product
    ranks: int = 0  # of their two adapters together


class Adapted(NamedTuple):
    reads: str  # what its input is called. Layers that read the same rows keep them once
    inputs: int
    outputs: int
    rank: int


class LayerWidths(NamedTuple):
    heads: Heads
    mlp: int
    experts: Experts
    mixer: tuple[int, int]  # the numbers that it keeps in the dtype of the products, and those in fp32
    norms: int
    loose_norms: int  # parts whose input is kept beside their norm's, since the two are not fused
    adapted: tuple[Adapted, ...]
    is_fused: bool  # its MLP, or it has none but experts


def layer_widths(transformer: PreTrainedModel, hidden: int) -> list[LayerWidths]:
    """A model that does not show its layers gets one that is like Llama's, at the sizes in its config."""
    parts, traced = parts_of(transformer), {}
    widths = []
    for layer in layers_of(transformer) or [nn.Module()]:
        children, mixers, experts = list(layer.children()), mixers_of([layer]), _experts(layer, transformer)
        mlps = [getattr(each, parts.mlps[each].writer).in_features for each in children if each in parts.mlps]
        shared = sum(each.in_features for name, each in layer.named_modules() if name.endswith("expert.down_proj"))
        for mixer in mixers:
            if (kind := (type(mixer), any(each.requires_grad for each in mixer.parameters()))) not in traced:
                traced[kind] = _kept_by_mixer(mixer, hidden)
        is_known = bool(mlps or experts.number)
        fused = [each for each in children if each in parts.mlps or each in parts.attentions]
        widths.append(
            LayerWidths(
                heads=Heads()
                if mixers and not hasattr(layer, "self_attn")
                else _heads(layer, parts, transformer, hidden),
                mlp=sum(mlps) + 2 * shared
                if is_known
                else text_value(transformer.config, "intermediate_size") or 4 * hidden,
                experts=experts,
                mixer=traced[kind] if mixers else (0, 0),
                norms=max(sum(each in parts.norms for each in children), 2),
                loose_norms=(not mixers) + bool(mlps) - sum(each in parts.own_norms for each in fused),
                adapted=_adapted(layer),
                is_fused=is_known,
            )
        )
    return widths


def _heads(layer: Any, parts: Parts, transformer: PreTrainedModel, hidden: int) -> Heads:
    module: Any = next(
        (each for each in layer.children() if each in parts.attentions), getattr(layer, "self_attn", None)
    )
    if module in parts.attentions:
        part: Attention = parts.attentions[module]
        (query, key, _), options = part.widths, part.options
        window, normed = options.get("sliding_window") or 0, (query + key) * bool(part.norms)
        return Heads(
            query // part.head_size, query, key, window, normed, 0, bool(options.get("softcap")), part.has_sinks
        )
    value = partial(text_value, transformer.config)
    count = value("num_attention_heads") or 1
    size = getattr(module, "head_dim", None) or value("head_dim") or hidden // count
    query, key = count * size, (value("num_key_value_heads") or count) * size
    window = getattr(module, "sliding_window", value("sliding_window")) or 0
    has_gate = getattr(getattr(module, "q_proj", None), "out_features", 0) == 2 * query
    others = 2 * query * has_gate + 2 * key * hasattr(module, "v_norm")
    normed = (query + key) * hasattr(module, "q_norm")
    return Heads(count, query, key, window, normed, others, bool(value("attn_logit_softcapping")))


def _experts(layer: nn.Module, transformer: PreTrainedModel) -> Experts:
    for mixture in mixtures_of(layer):
        first = getattr(mixture.experts, mixture.stacks[0])
        chosen = getattr(mixture.router, "top_k", None) or text_value(transformer.config, "num_experts_per_tok")
        chosen = chosen or text_value(transformer.config, "top_k_experts") or len(first)
        ranks = sum(rank for adapter in mixture.adapters.values() for rank in adapter.r.values())
        return Experts(len(first), chosen, first.shape[2 if mixture.experts.is_transposed else 1], ranks)
    return Experts()


def _adapted(layer: nn.Module) -> tuple[Adapted, ...]:
    def reads(path: str, width: int) -> str:
        part, _, name = path.rpartition(".")
        return "attended" if name in ("o_proj", "out_proj") and part == "self_attn" else f"{part} {width}"

    modules: dict[str, Any] = dict(layer.named_modules())
    return tuple(
        Adapted(reads(path, each.in_features), each.in_features, each.out_features, sum(each.r.values()))
        for path, each in modules.items()
        if hasattr(each, "lora_A") and not hasattr(each, "parameter_name")
    )


def _kept_by_mixer(mixer: nn.Module, hidden: int) -> tuple[int, int]:
    """These differ too much for a formula, so a copy without values is run, and autograd is asked."""
    kept: dict[torch.UntypedStorage, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()] = tensor.itemsize
        return tensor

    with suppress(Exception), torch.enable_grad(), quiet_transformers():  # a kernel may insist on a real device
        traced = copy.deepcopy(mixer).to(torch.bfloat16).eval()
        with saved_tensors_hooks(note, lambda tensor: tensor):
            traced(torch.empty(1, _TRACED_TOKENS, hidden, dtype=torch.bfloat16, device="meta", requires_grad=True))
        weights = {each.untyped_storage() for each in traced.parameters()}
        narrow, wide = (
            sum(storage.nbytes() for storage, itemsize in kept.items() if itemsize == size and storage not in weights)
            // (size * _TRACED_TOKENS)
            for size in (2, 4)
        )
        return narrow, wide
    return _UNTRACED_MIXER * hidden, 0
