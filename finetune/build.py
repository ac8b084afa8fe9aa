"""From settings to a model that is loaded, adapted and parallelized. What cannot work is refused first."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
from peft import PeftConfig
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.adapters.quantization import check_quantisation, packings, quantise_layers
from finetune.adapters.setup import add_adapter, choose_adapter, saved_tensors, start_adapter
from finetune.adapters.token_rows import has_unsaved_rows
from finetune.config.schema import LoadingSettings, Settings
from finetune.errors import InputError
from finetune.forward.execution import Execution, usual_execution
from finetune.forward.experts import take_over_experts
from finetune.forward.host_embeddings import check_offloadable, move_all_but_ends
from finetune.forward.recomputation import checkpoint_activations
from finetune.model.architectures import (
    Model,
    architecture_of,
    brings_code,
    check_freezing,
    families_with,
    freeze,
    sees_images,
    splits_tokens,
    transformer_of,
    vocabulary_size,
)
from finetune.model.cpu_memory import bound_kernel_caches
from finetune.model.experts import check_balancing, reach_unused_experts
from finetune.model.loading import fit_to_tokenizer, load_model
from finetune.model.meta_loading import InModelsForm, empty_model, match_weights, materialise, on_tensors, open_weights
from finetune.model.precision import Precision
from finetune.model.stored_forms import is_mxfp4
from finetune.parallel.layout import Layout
from finetune.parallel.parallelize import parallelize, replicate
from finetune.parallel.world import World, mesh_shape
from finetune.weights.lazy import LazyTensors, named_tensors


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    layout: Layout
    embeddings_grew: bool  # or changed otherwise, so that an adapter's file has to carry them
    needs_first_adapter: bool  # frozen tensors came from --from_peft_checkpoint, and are in no checkpoint


@dataclass(frozen=True)
class _Adapted:
    model: Model
    saved: LazyTensors  # the tensors of --from_peft_checkpoint
    saved_has_frozen: bool
    has_unsaved_rows: bool


def choose_method(settings: Settings, config: PretrainedConfig) -> PeftConfig | None:
    """The adapter, if there is one. What cannot be trained in this way is refused, from the config alone."""
    check_quantisation(settings)
    check_freezing(settings, config)
    if settings.add_tokens and architecture_of(config.model_type).input_only_tokens:
        raise InputError(f"The vocabulary of {settings.model_name} cannot grow. Leave out --add_tokens.")
    if settings.objective != "sft" and sees_images(config):
        raise InputError(
            f"--objective {settings.objective} does not train on images, and {settings.model_name} is a vision model. "
            "Use --objective sft, or a model that reads text."
        )
    if settings.router_loss_weight:
        check_balancing(settings.model_name, config, settings.trust_remote_code)
    return choose_adapter(settings, config)


def build_model(
    settings: Settings,
    config: PretrainedConfig,
    adapter: PeftConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    world: World,
    execution: Execution | None = None,
    loaded: Mapping[str, torch.Tensor] | None = None,
) -> BuiltModel:
    """`loaded` has the values of the model's files, and is never changed."""
    bound_kernel_caches(settings, precision.compute, world.device)
    execution = execution or usual_execution(settings, world.device)
    build = partial(_loaded_whole, loaded=loaded) if loads_whole(settings, config) else _filled_in_place
    adapted, layout = build(settings, config, adapter, tokenizer, precision, world, execution)
    transformer = transformer_of(adapted.model)
    take_over_experts(transformer)
    reach_unused_experts(transformer)
    if execution.offloads_embeddings:
        check_offloadable(transformer)
        move_all_but_ends(adapted.model, transformer, world.device)
    start_adapter(adapted.model, settings.seed, adapted.saved, world.device)
    suits_ddp = not (sees_images(config) or execution.offloads_embeddings)
    layout = layout or replicate(adapted.model, world, suits_ddp)
    if execution.checkpointed_part:
        checkpoint_activations(transformer, execution)
    embeddings_changed = adapted.has_unsaved_rows or adapted.saved_has_frozen
    return BuiltModel(adapted.model, layout, embeddings_changed, adapted.saved_has_frozen)


def loads_whole(settings: Settings, config: PretrainedConfig) -> bool:
    return not (settings.shards_model or settings.quantization or is_mxfp4(config))


def _adapted(
    transformer: PreTrainedModel,
    stored_rows: int,
    tokenizer: PreTrainedTokenizerBase,
    adapter: PeftConfig | None,
    settings: Settings,
) -> _Adapted:
    freeze(transformer, settings)
    model: Model = add_adapter(transformer, adapter) if adapter else transformer
    saved = saved_tensors(model, settings) if settings.from_peft_checkpoint else {}
    has_frozen = any(not tensor.requires_grad for name, tensor in named_tensors(model).items() if name in saved)
    return _Adapted(model, saved, has_frozen, has_unsaved_rows(transformer, stored_rows, tokenizer))


def _loaded_whole(
    settings: Settings,
    config: PretrainedConfig,
    adapter: PeftConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    world: World,
    execution: Execution,
    loaded: Mapping[str, torch.Tensor] | None,
) -> tuple[_Adapted, Layout | None]:
    stored_rows, dtype = vocabulary_size(config), precision.weights
    transformer = (
        on_tensors(settings, copy.deepcopy(config), dtype, loaded) if loaded else load_model(settings, config, dtype)
    )
    fit_to_tokenizer(transformer, tokenizer)
    adapted = _adapted(transformer, stored_rows, tokenizer, adapter, settings)
    if loaded:
        for name, tensor in named_tensors(adapted.model).items():
            if tensor.requires_grad or name in adapted.saved:  # which will be written to
                tensor.data = tensor.data.clone()
    if execution.offloads_embeddings:
        adapted.model.cpu()
    else:
        adapted.model.to(world.device)
    return adapted, None


def _filled_in_place(
    settings: Settings,
    config: PretrainedConfig,
    adapter: PeftConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    world: World,
    execution: Execution,
) -> tuple[_Adapted, Layout | None]:
    """The model is built empty and given its final form, so that no rank holds more than its own part of that."""
    fsdp, stored_rows = settings.fsdp_config, vocabulary_size(config)
    stored, origin = open_weights(settings), fsdp.dcp_path or settings.model_name
    transformer = empty_model(settings, config, precision.weights)
    source = InModelsForm(stored, transformer, origin)
    by_plain_name = match_weights(transformer, source, origin)
    fit_to_tokenizer(transformer, tokenizer)
    # peft renames the tensors and sharding replaces them, so they are followed by identity and then by name.
    plain = transformer.state_dict(keep_vars=True)
    by_tensor = {plain[name]: stored for name, stored in by_plain_name.items()}
    adapted = _adapted(transformer, stored_rows, tokenizer, adapter, settings)
    model = adapted.model
    stored_names = {name: by_tensor[t] for name, t in model.state_dict(keep_vars=True).items() if t in by_tensor}
    quantise_layers(model, packings(model, settings, precision.weights))

    layout = None
    if settings.shards_model:
        layout = parallelize(
            model, transformer, settings, precision.compute, world, execution.reduces_once, execution.samples_gathered
        )
    on_host = execution.offloads_embeddings or (settings.enable_fsdp and fsdp.fsdp_cpu_offload)
    materialise(model, stored_names, source, torch.device("cpu") if on_host else world.device, world.device)
    return adapted, layout


def check_layout(settings: Settings, config: PretrainedConfig, world: World) -> None:
    if settings.sequence_tiling == "true":
        _check_splitting_tokens("--sequence_tiling", settings, config)
    if world.context_size > 1:
        _check_splitting_tokens("--context_parallel", settings, config)
        if world.size % (needed := world.context_size * world.tensor_size):
            beside = f" with --tensor_parallel {world.tensor_size}" * (world.tensor_size > 1)
            raise InputError(
                f"--context_parallel {world.context_size}{beside} needs a multiple of {needed} processes, and this job "
                f"has {world.size}. Start it with torchrun --nproc_per_node {needed}."
            )
    if world.splits_model:
        _check_architecture(settings, config, world)
        if obstacle := _obstacle(config, world.tensor_size, world.stages, world.size):
            raise InputError(f"{obstacle}. {_alternatives(config, world)}")
    if settings.enable_fsdp:
        mesh_shape(settings.fsdp_config, world)


def _check_splitting_tokens(flag: str, settings: LoadingSettings, config: PretrainedConfig) -> None:
    if not splits_tokens(settings, config):
        raise InputError(
            f"{flag} splits the rows of these architectures: {families_with(attrgetter('splits_layers'))}. "
            f"{_described(settings, config)}. Leave it out, and save memory with --offload_activations."
        )


def _check_architecture(settings: LoadingSettings, config: PretrainedConfig, world: World) -> None:
    for flag, size, splits in (
        ("--tensor_parallel", world.tensor_size, attrgetter("splits_matrices")),
        ("--pipeline_parallel", world.stages, attrgetter("splits_layers")),
    ):
        if size > 1 and (brings_code(settings, config) or not splits(architecture_of(config.model_type))):
            raise InputError(
                f"{flag} splits these architectures: {families_with(splits)}. "
                f"{_described(settings, config)}. Leave it out, and use --enable_fsdp."
            )


def _described(settings: LoadingSettings, config: PretrainedConfig) -> str:
    kind = "brings its own code" if brings_code(settings, config) else f"is a {config.model_type} model"
    return f"{settings.model_name} {kind}"


def _obstacle(whole: PretrainedConfig, tensor_size: int, stages: int, processes: int) -> str | None:
    config = whole.get_text_config()
    if tensor_size > 1 and not architecture_of(whole.model_type).splits_matrices:
        return "its matrices cannot be split"
    divided = {"key-value heads": config.num_key_value_heads, "MLP width": config.intermediate_size}
    for part, size in divided.items():
        if size % tensor_size:
            return f"--tensor_parallel {tensor_size} does not divide the model's {part}, {size}"
    if stages > config.num_hidden_layers:
        return f"--pipeline_parallel {stages} is more than the model's layers, {config.num_hidden_layers}"
    if processes % (tensor_size * stages):
        return (
            f"--tensor_parallel {tensor_size} and --pipeline_parallel {stages} need a multiple of "
            f"{tensor_size * stages} processes, and there {'is' if processes == 1 else 'are'} {processes}"
        )
    return None


def _alternatives(config: PretrainedConfig, world: World) -> str:
    divisors = [size for size in range(1, world.size + 1) if not world.size % size]
    pairs = [f"{a} and {b}" for a in divisors for b in divisors if not _obstacle(config, a, b, world.size)]
    text = config.get_text_config()
    tensor_sizes = [
        str(size) for size in range(1, text.num_key_value_heads + 1) if not _obstacle(config, size, 1, size)
    ]
    return (
        f"On the processes of this job, these sizes of --tensor_parallel and --pipeline_parallel would work: "
        f"{', '.join(pairs)}. With another --nproc_per_node for torchrun, the model allows --tensor_parallel "
        f"{' or '.join(tensor_sizes)}, and --pipeline_parallel up to {text.num_hidden_layers}."
    )
