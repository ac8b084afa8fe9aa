"""From settings to a model that is loaded, adapted and spread over the ranks."""

from dataclasses import dataclass

import torch
from peft import PeftConfig
from transformers import GradientCheckpointingLayer, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.model.adapter_start import start_adapter
from finetune.model.adapters import add_adapter, choose_adapter
from finetune.model.architectures import sees_images, vocabulary_size
from finetune.model.execution import checkpointed_layers
from finetune.model.freezing import check_freezing, freeze
from finetune.model.kernel_caches import bound_kernel_caches
from finetune.model.loading import fit_to_tokenizer, load_model
from finetune.model.meta_loading import empty_model, match_weights, materialise, open_weights
from finetune.model.precision import Precision
from finetune.model.quantising import check_quantisation, packings, quantise_layers
from finetune.model.saved_adapter import saved_tensors
from finetune.model.scorers import Model, transformer_of
from finetune.model.token_rows import has_unsaved_rows
from finetune.parallel.layout import Layout
from finetune.parallel.replicate import replicate
from finetune.parallel.spreading import spread
from finetune.parallel.world import World
from finetune.weights.lazy import Plan
from finetune.weights.names import named_tensors


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    layout: Layout
    embeddings_grew: bool  # or changed otherwise, so that an adapter's file has to carry them
    needs_first_adapter: bool  # frozen tensors came from --from_peft_checkpoint, and are in no checkpoint


@dataclass(frozen=True)
class _Adapted:
    model: Model
    saved: Plan  # the tensors of --from_peft_checkpoint
    saved_has_frozen: bool
    has_unsaved_rows: bool


def choose_method(settings: Settings, config: PretrainedConfig) -> PeftConfig | None:
    """The adapter, if there is one. What cannot be trained in this way is refused, from the config alone."""
    check_quantisation(settings)
    check_freezing(settings, config)
    if settings.add_tokens and config.model_type == "mllama":
        raise InputError("The vocabulary of Llama 3.2 Vision cannot grow. Leave out --add_tokens.")
    return choose_adapter(settings, config)


def build_model(
    settings: Settings,
    config: PretrainedConfig,
    adapter: PeftConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    world: World,
    checkpointed_part: float = 0.0,
) -> BuiltModel:
    bound_kernel_caches(settings, precision.compute, world.device)
    in_place = settings.enable_fsdp or world.splits_model or settings.quantization
    build = _filled_in_place if in_place else _loaded_whole
    adapted, layout = build(settings, config, adapter, tokenizer, precision, world)
    start_adapter(adapted.model, settings.seed, adapted.saved, world.device)
    layout = layout or replicate(adapted.model, world, uses_all_weights=not sees_images(config))
    if checkpointed_part:
        _checkpoint_activations(transformer_of(adapted.model), checkpointed_part)
    embeddings_changed = adapted.has_unsaved_rows or adapted.saved_has_frozen
    return BuiltModel(adapted.model, layout, embeddings_changed, adapted.saved_has_frozen)


def _adapted(
    transformer: PreTrainedModel, stored_rows: int, adapter: PeftConfig | None, settings: Settings
) -> _Adapted:
    freeze(transformer, settings)
    model: Model = add_adapter(transformer, adapter) if adapter else transformer
    saved = saved_tensors(model, settings) if settings.from_peft_checkpoint else {}
    has_frozen = any(not tensor.requires_grad for name, tensor in named_tensors(model).items() if name in saved)
    return _Adapted(model, saved, has_frozen, has_unsaved_rows(transformer, stored_rows))


def _loaded_whole(
    settings: Settings,
    config: PretrainedConfig,
    adapter: PeftConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    world: World,
) -> tuple[_Adapted, Layout | None]:
    stored_rows = vocabulary_size(config)
    transformer = load_model(settings, config, precision.weights)
    fit_to_tokenizer(transformer, tokenizer)
    adapted = _adapted(transformer, stored_rows, adapter, settings)
    adapted.model.to(world.device)
    return adapted, None


def _filled_in_place(
    settings: Settings,
    config: PretrainedConfig,
    adapter: PeftConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    world: World,
) -> tuple[_Adapted, Layout | None]:
    """The model is built empty and given its final form, so that no rank holds more than its own part of that."""
    fsdp, stored_rows = settings.fsdp_config, vocabulary_size(config)
    source = open_weights(settings)
    transformer = empty_model(settings, config, precision.weights)
    by_plain_name = match_weights(transformer, source, fsdp.dcp_path or settings.model_name)
    fit_to_tokenizer(transformer, tokenizer)
    # peft renames the tensors and sharding replaces them, so they are followed by identity and then by name.
    plain = transformer.state_dict(keep_vars=True)
    by_tensor = {plain[name]: stored for name, stored in by_plain_name.items()}
    adapted = _adapted(transformer, stored_rows, adapter, settings)
    model = adapted.model
    stored_names = {name: by_tensor[t] for name, t in model.state_dict(keep_vars=True).items() if t in by_tensor}
    quantise_layers(model, packings(model, settings, precision.weights))

    spreads = settings.enable_fsdp or world.splits_model
    layout = spread(model, transformer, settings, precision.compute, world) if spreads else None
    home = torch.device("cpu") if settings.enable_fsdp and fsdp.fsdp_cpu_offload else world.device
    materialise(model, stored_names, source, home, world.device)
    return adapted, layout


def _checkpoint_activations(transformer: PreTrainedModel, part: float) -> None:
    # transformers renamed this method within the range of versions that we admit.
    enable = getattr(transformer, "activation_checkpointing_enable", transformer.gradient_checkpointing_enable)
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise InputError(f"{error} Add --activation_checkpointing false.") from error
    # The first ones: by the time that they are recomputed, the later layers' activations are gone.
    layers = [layer for layer in transformer.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers[checkpointed_layers(part, len(layers)) :]:
        layer.gradient_checkpointing = False
