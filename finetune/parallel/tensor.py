"""Tensor parallelism: each rank computes some of a layer's heads, some of its MLP, and some of the vocabulary.

Split weights are DTensors, so that FSDP, checkpoints and loaders know their place. Activations stay plain tensors, so
that attention, peft and autocast need not know. A layer costs two sums over the ranks in each direction.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

from finetune.parallel.layout import local_operand
from finetune.parallel.peers import Peers
from finetune.parallel.stages import StandIn
from finetune.parallel.vocabulary import SplitHead, split_embedding


def split_matrices(transformer: Any, mesh: DeviceMesh) -> set[nn.Parameter]:
    """Returns the weights that stay whole and serve only this rank's part, whose gradients have to be summed."""
    peers = Peers(mesh)
    regions: list[nn.Module] = []
    for layer in transformer.model.layers:
        if not isinstance(layer, StandIn):
            attention, mlp = layer.self_attn, layer.mlp
            for norm in (layer.input_layernorm, layer.post_attention_layernorm):
                norm.register_forward_hook(lambda _, __, output: peers.fan_out(output))
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
                _split_outputs(linear, peers)
            for linear in (attention.o_proj, mlp.down_proj):
                _split_inputs(linear, peers)
            regions += [attention, mlp]

    embedding, head = _base(transformer.get_input_embeddings()), transformer.get_output_embeddings()
    tied = bool(set(embedding.parameters()) & set(head.parameters()))
    if not isinstance(embedding, StandIn):
        split_embedding(embedding, peers)  # its adapter is small, and stays whole
    if not isinstance(head, StandIn):
        _split_outputs(head, peers)
        head.forward = SplitHead(head.forward, transformer.config.vocab_size, peers)
        regions.append(head)
    if tied:
        _base(head).weight = embedding.weight
    return {weight for region in regions for weight in region.parameters() if not isinstance(weight, DTensor)}


def _base(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def _split_outputs(layer: Any, peers: Peers) -> None:
    """Column-parallel: the whole input gives this rank's outputs."""
    for linear in (_base(layer), *getattr(layer, "lora_B", {}).values()):
        linear.weight = peers.split(linear.weight, 0)
        if linear.bias is not None:
            linear.bias = peers.split(linear.bias, 0)
        linear.forward = partial(_own_outputs, linear)


def _split_inputs(layer: Any, peers: Peers) -> None:
    """Row-parallel: this rank's inputs give a term of the whole output. The adapter's term joins the same sum."""
    for linear in (_base(layer), *getattr(layer, "lora_A", {}).values()):
        linear.weight = peers.split(linear.weight, 1)
        linear.forward = partial(_own_term, linear, peers)
    for dropout in getattr(layer, "lora_dropout", {}).values():
        if isinstance(dropout, nn.Dropout):
            dropout.forward = partial(_own_dropout, dropout, peers)  # type: ignore[method-assign]
    layer.register_forward_hook(lambda _, __, term: peers.sum(term))


def _own_outputs(linear: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    bias = None if linear.bias is None else local_operand(linear.bias)
    return functional.linear(hidden, local_operand(linear.weight), bias)


def _own_term(linear: nn.Linear, peers: Peers, hidden: torch.Tensor) -> torch.Tensor:
    # One term carries the bias. The others take it times zero, so that every rank has a gradient to sum.
    bias = None if linear.bias is None else linear.bias * (peers.rank == 0)
    return functional.linear(hidden, local_operand(linear.weight), bias)


def _own_dropout(dropout: nn.Dropout, peers: Peers, part: torch.Tensor) -> torch.Tensor:
    """Peers share a seed. Each draws the whole input's mask and keeps its part, or all parts would get the same."""
    if not dropout.training:
        return part
    whole = functional.dropout(part.new_ones(*part.shape[:-1], part.shape[-1] * peers.size), dropout.p)
    return part * whole.chunk(peers.size, dim=-1)[peers.rank].bool() / (1 - dropout.p)
