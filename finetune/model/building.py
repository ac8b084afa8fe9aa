"""From settings to a model that is loaded, adapted and spread over the ranks."""

from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.model.adapters import add_lora, initialise_lora
from finetune.model.architectures import sees_images, vocabulary_size
from finetune.model.loading import fit_to_tokenizer, load_model
from finetune.model.meta_loading import empty_model, match_weights, materialise, open_weights
from finetune.model.precision import Precision
from finetune.model.scorers import Model, transformer_of
from finetune.parallel.layout import Layout
from finetune.parallel.replicate import replicate
from finetune.parallel.spreading import spread
from finetune.parallel.world import World


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    layout: Layout
    embeddings_grew: bool


def build_model(
    settings: Settings, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, precision: Precision, world: World
) -> BuiltModel:
    rows = vocabulary_size(config)
    build = _sharded if settings.enable_fsdp or world.splits_model else _replicated
    model, layout = build(settings, config, tokenizer, precision, world)
    if settings.checkpoints_activations:
        _checkpoint_activations(transformer_of(model))
    return BuiltModel(model, layout, embeddings_grew=vocabulary_size(model.config) > rows)


def _replicated(
    settings: Settings, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, precision: Precision, world: World
) -> tuple[Model, Layout]:
    transformer = load_model(settings, config, precision.weights)
    fit_to_tokenizer(transformer, tokenizer)
    model: Model = add_lora(transformer, settings) if settings.use_peft else transformer
    initialise_lora(model, settings.seed)
    model.to(world.device)
    return model, replicate(model, world, uses_all_weights=not sees_images(config))


def _sharded(
    settings: Settings, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, precision: Precision, world: World
) -> tuple[Model, Layout]:
    fsdp = settings.fsdp_config
    source = open_weights(settings)
    transformer = empty_model(settings, config, precision.weights)
    by_plain_name = match_weights(transformer, source, fsdp.dcp_path or settings.model_name)
    fit_to_tokenizer(transformer, tokenizer)
    # peft renames the tensors and sharding replaces them, so they are followed by identity and then by name.
    plain = transformer.state_dict(keep_vars=True)
    by_tensor = {plain[name]: stored for name, stored in by_plain_name.items()}
    model: Model = add_lora(transformer, settings) if settings.use_peft else transformer
    stored_names = {name: by_tensor[t] for name, t in model.state_dict(keep_vars=True).items() if t in by_tensor}

    layout = spread(model, transformer, settings, precision.compute, world)
    home = torch.device("cpu") if settings.enable_fsdp and fsdp.fsdp_cpu_offload else world.device
    materialise(model, stored_names, source, home, world.device)
    initialise_lora(model, settings.seed)
    return model, layout


def _checkpoint_activations(transformer: PreTrainedModel) -> None:
    # transformers renamed this method within the range of versions that we admit.
    enable = getattr(transformer, "activation_checkpointing_enable", transformer.gradient_checkpointing_enable)
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise InputError(f"{error} Add --activation_checkpointing false.") from error
