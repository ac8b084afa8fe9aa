"""Build the model without memory, spread it over the ranks, and let each rank read only its slices."""

import copy
import re
from collections.abc import Mapping
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from finetune.config.dataset_names import expanded
from finetune.config.schema import LoadingSettings
from finetune.errors import InputError
from finetune.model.architectures import auto_class, own_attention, saved_names
from finetune.model.loading import check_coverage, grown, loading, model_files, model_location, own_generation_config
from finetune.model.stored_forms import assemblies, is_mxfp4
from finetune.parallel.layout import local_part
from finetune.private_apis import expected_leftovers, note_stored_names
from finetune.weights.quantised import Quantised
from finetune.weights.reading import DcpSource, SafetensorsSource, WeightSource, assign, local_region


def empty_model(settings: LoadingSettings, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The parameters are on the meta device. The buffers are real, since no file holds the rotary embedding's."""
    if is_mxfp4(config):  # its experts are unpacked as they are read
        config = copy.deepcopy(config)
        del config.quantization_config
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = auto_class(config).from_config(
            config, dtype=dtype, trust_remote_code=settings.trust_remote_code, **own_attention(config)
        )
    model.tie_weights()  # init_empty_weights unties them
    model.generation_config = own_generation_config(settings) or model.generation_config
    return model


def on_tensors(
    settings: LoadingSettings, config: PretrainedConfig, dtype: torch.dtype, tensors: Mapping[str, torch.Tensor]
) -> PreTrainedModel:
    """A new model that shares the memory of another's weights, wherever their dtype is the one that it needs."""
    model = empty_model(settings, config, dtype)
    own = model.state_dict(keep_vars=True)
    names = {tensor: name for name, tensor in own.items()}  # one for each tied weight
    made = {tensor: tensors[name].detach().to(tensor.dtype) for tensor, name in names.items()}
    made |= {old: nn.Parameter(new, old.requires_grad) for old, new in made.items() if isinstance(old, nn.Parameter)}
    model.load_state_dict({name: made[tensor] for name, tensor in own.items()}, assign=True)
    model.name_or_path = model.config.name_or_path
    return model


def open_weights(settings: LoadingSettings) -> WeightSource:
    if settings.fsdp_config.dcp_path:
        return DcpSource(expanded(settings.fsdp_config.dcp_path))
    files = model_files(settings)
    if files[0].suffix != ".safetensors":
        raise InputError(
            f"{settings.model_name} has no safetensors files, which could be read one slice at a time. "
            "Load it with transformers, and write it again with save_pretrained."
        )
    with loading("weights", model_location(settings)):
        return SafetensorsSource(files)


class InModelsForm:
    """Offers the tensors that the files hold in another form under the model's own names, in place of their parts."""

    def __init__(self, source: WeightSource, model: PreTrainedModel, origin: str) -> None:
        note_stored_names(model, source.shapes)
        tensors, self._source = model.state_dict(keep_vars=True), source
        known = {name for name, old in saved_names(model, tensors).items() if {name, old} & source.shapes.keys()}
        wanted = {name: tensor for name, tensor in tensors.items() if name not in known}
        self._assemblies = assemblies(model, wanted, source.shapes, origin)
        parts = {part for assembly in self._assemblies.values() for part in assembly.parts}
        self.shapes: Mapping[str, tuple[int, ...]] = {
            **{name: shape for name, shape in source.shapes.items() if name not in parts},
            **{name: tuple(tensors[name].shape) for name in self._assemblies},
        }

    def load_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        self._source.load_into({name: target for name, target in targets.items() if name not in self._assemblies})
        for name, target in targets.items():
            if name in self._assemblies and local_part(target).numel():
                first = local_region(target)[0].start or 0
                self._assemblies[name].fill(local_part(target), first, partial(whole_tensor, self._source))


def match_weights(model: PreTrainedModel, source: WeightSource, origin: str) -> dict[str, str]:
    """The stored name of each of the model's tensors. Any of a tied weight's names will do."""
    names: dict[torch.Tensor, list[str]] = {}
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    in_files = {name: name if name in source.shapes else old for name, old in saved_names(model, tensors).items()}
    stored = {
        tensor: [in_files[name] for name in aliases if in_files[name] in source.shapes]
        for tensor, aliases in names.items()
    }
    used = {name for found in stored.values() for name in found}
    leftover = re.compile("|".join([r"rotary_emb\.inv_freq$", *expected_leftovers(model)]))
    check_coverage(
        origin,
        missing=[names[tensor][0] for tensor, found in stored.items() if not found],
        misshapen=[found[0] for tensor, found in stored.items() if found and source.shapes[found[0]] != tensor.shape],
        unused=[name for name in source.shapes if name not in used and not leftover.search(name)],
    )
    for tensor, found in stored.items():
        if len(found) > 1 and not torch.equal(*(whole_tensor(source, name, tensor.dtype) for name in found[:2])):
            raise InputError(
                f"The config of {origin} ties {found[0]} to {found[1]}, and its files hold different values. "
                "Set tie_word_embeddings to false in config.json."
            )
    return {names[tensor][0]: found[0] for tensor, found in stored.items()}


def materialise(
    model: nn.Module, stored_names: Mapping[str, str], source: WeightSource, home: torch.device, device: torch.device
) -> None:
    """Allocate the shards at `home` and fill those that have a stored name. Buffers go where the model computes."""
    _allocate(model, home, device)
    tensors = model.state_dict(keep_vars=True)
    targets = {stored: tensors[name] for name, stored in stored_names.items() if name in tensors}
    for stored in [stored for stored, target in targets.items() if source.shapes[stored] != target.shape]:
        target = targets.pop(stored)
        assign(target, grown(whole_tensor(source, stored, target.dtype), len(target)))
    source.load_into(targets)
    for name, layer in model.named_modules():
        if isinstance(layer, Quantised):  # one weight at a time, and whole, since its scales span the shards
            weight = whole_tensor(source, stored_names[layer.packing.weight_name(name)], layer.packing.dtype)
            assign(layer.packed, layer.packing.pack(weight.to(device)))


def _allocate(model: nn.Module, home: torch.device, device: torch.device) -> None:
    """`to_empty` would discard the buffers' values, and untie weights that are not sharded."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    first_names = {weight: name for name, weight in model.named_parameters()}
    sources = {name: first_names[weight] for name, weight in model.named_parameters(remove_duplicate=False)}
    del first_names  # a tensor that is still referred to cannot be swapped
    model.to_empty(device=home)
    restored = {name: buffer.to(device) for name, buffer in buffers.items() if not buffer.is_meta}
    restored |= {name: model.get_parameter(first) for name, first in sources.items() if name != first}
    for name, tensor in restored.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def whole_tensor(source: WeightSource, name: str, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(source.shapes[name], dtype=dtype)
    source.load_into({name: tensor})
    return tensor
