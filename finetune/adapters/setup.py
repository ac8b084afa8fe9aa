"""Choosing a new or a saved adapter, checking it against the model and the layout, adding it, and its first values."""

import copy
import hashlib
import logging
import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from peft import AdaptionPromptConfig, LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from finetune.adapters.targets import log_targets, lora_config_for
from finetune.config.dataset_names import expanded
from finetune.config.schema import LoadingSettings
from finetune.errors import InputError, first_line
from finetune.model.architectures import architecture_of, families_with, freeze_idle, skeleton
from finetune.model.loading import hub_revision, loading
from finetune.parallel.layout import local_part
from finetune.private_apis import optional_file
from finetune.weights.lazy import LazyTensors, named_tensors, stored_adapter_name
from finetune.weights.merging import is_transposed
from finetune.weights.quantised import QuantisedLinear, import_bitsandbytes
from finetune.weights.reading import assign, in_files

log = logging.getLogger(__name__)


def choose_adapter(settings: LoadingSettings, config: PretrainedConfig) -> PeftConfig | None:
    """peft's config for the run, tried on a model without weights."""
    if not settings.use_peft:
        return None
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = skeleton(config, settings.trust_remote_code)
        if settings.from_peft_checkpoint:
            adapter = saved_config(settings)
        elif settings.peft_method == "llama_adapter":
            adapter = _llama_adapter(settings, config)
        else:
            adapter = lora_config_for(model, settings.lora_config)
            log_targets(adapter, model, settings.lora_config)
        _check_layout(adapter, settings)
        adapter.revision = hub_revision(settings)  # by which peft loads the base
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        try:
            add_adapter(model, adapter)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The adapter does not fit {settings.model_name}: {first_line(error)} "
                f"Change {'--model_name' if settings.from_peft_checkpoint else 'the modules that it names'}."
            ) from error
    is_adapted = (model.get_input_embeddings(), model.get_output_embeddings()) != ends
    if is_adapted and ends[0].weight is ends[1].weight and not getattr(adapter, "trainable_token_indices", None):
        log.info("The adapter changes the embedding and the head separately, so a merged model no longer ties them.")
    return adapter


def add_adapter(model: PreTrainedModel, adapter: PeftConfig) -> PeftModel:
    with suppress(ImportError):
        import_bitsandbytes()  # before peft does
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # `choose_adapter` says it, once
        adapted = cast(PeftModel, get_peft_model(model, copy.deepcopy(adapter)))  # peft writes into its config
    if isinstance(adapter, AdaptionPromptConfig):  # peft keeps the forward that it found, and would miss ours
        adapted.base_model.forward = model.__call__
    freeze_idle(model)  # again, after `bias` and `modules_to_save`
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # peft upcasts LoRA's matrices, but not all that trains with them
            parameter.data = parameter.data.float()
    return adapted


def _llama_adapter(settings: LoadingSettings, config: PretrainedConfig) -> AdaptionPromptConfig:
    if not architecture_of(config.model_type).takes_llama_adapter:
        families = families_with(lambda architecture: architecture.takes_llama_adapter)
        raise InputError(
            f"--peft_method llama_adapter fits these architectures: {families}. "
            f"{settings.model_name} is a {config.model_type} model. Use --peft_method lora."
        )
    if getattr(config, "head_dim", None) not in (None, config.hidden_size // config.num_attention_heads):
        raise InputError(
            f"--peft_method llama_adapter needs heads that add up to the hidden size, and those of "
            f"{settings.model_name} do not. Use --peft_method lora."
        )
    asked, layers = settings.llama_adapter_config, config.num_hidden_layers
    if asked.adapter_layers > layers:
        if "adapter_layers" in asked.model_fields_set:
            raise InputError(
                f"--llama_adapter_config.adapter_layers is {asked.adapter_layers}. Give at most the model's {layers}."
            )
        log.info(f"The model has fewer than {asked.adapter_layers} layers, so all of its {layers} are adapted.")
    return AdaptionPromptConfig(
        adapter_len=asked.adapter_len, adapter_layers=min(asked.adapter_layers, layers), task_type="CAUSAL_LM"
    )


def _check_layout(adapter: PeftConfig, settings: LoadingSettings) -> None:
    if not isinstance(adapter, LoraConfig):
        if settings.enable_fsdp or settings.tensor_parallel > 1:
            flag = "--enable_fsdp" if settings.enable_fsdp else "--tensor_parallel"
            raise InputError(f"llama_adapter does not run with {flag}. Leave that out, or use --peft_method lora.")
    elif settings.tensor_parallel > 1:
        for feature in ("use_dora", "modules_to_save", "trainable_token_indices"):
            if getattr(adapter, feature):
                raise InputError(
                    f"--tensor_parallel cannot split an adapter with {feature}. "
                    "Use --enable_fsdp or --pipeline_parallel in its place."
                )


# Other starts, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_UNSUPPORTED = (
    *("lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora"),
    *("arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"),
)


def saved_config(settings: LoadingSettings) -> PeftConfig:
    name = _location(settings)
    if not Path(name, "adapter_config.json").is_file() and (Path(name).exists() or name.startswith((".", "/", "~"))):
        raise InputError(
            f"--from_peft_checkpoint {name} holds no adapter_config.json. Give the folder of a saved adapter. "
            "For a checkpoint, use --resume_from_checkpoint, or export it with --format adapter."
        )
    with loading("adapter", name):
        adapter: PeftConfig = PeftConfig.from_pretrained(
            str(Path(str(cached_file(name, "adapter_config.json"))).parent)
        )
    if unsupported := _unsupported(adapter):
        raise InputError(
            f"The adapter in {name} uses {unsupported}, which cannot be trained here. "
            "Merge it with peft's merge_and_unload, and train a new adapter on the result."
        )
    base = adapter.base_model_name_or_path
    if base and Path(base).name != Path(settings.model_name).absolute().name:
        log.warning(f"The adapter in {name} was made for {base}, and is now put on {settings.model_name}.")
    adapter.inference_mode, adapter.base_model_name_or_path = False, None
    adapter.task_type = "CAUSAL_LM"
    if isinstance(adapter, LoraConfig):
        adapter.init_lora_weights = True
    return adapter


def saved_tensors(model: nn.Module, settings: LoadingSettings) -> LazyTensors:
    """By the names of the whole, adapted model. peft's own loading passes over what is missing or left over."""
    name = _location(settings)
    with loading("adapter", name):
        file = optional_file(name, "adapter_model.safetensors")
        stored = in_files([Path(str(file or cached_file(name, "adapter_model.bin")))], None)
    tensors = named_tensors(model)
    names = {stored_adapter_name(own): own for own in tensors}
    plan = {names.get(key, key): lazy for key, lazy in stored.items() if ".original_module." not in key}
    filled = {tensors[own]: lazy for own, lazy in plan.items() if own in tensors}
    faults = {
        "which the model does not have": [own for own in plan if own not in tensors],
        "in another shape": [own for own in plan if own in tensors and plan[own].meta.shape != tensors[own].shape],
        "not at all": [own for own, tensor in tensors.items() if tensor.requires_grad and tensor not in filled],
    }
    for fault, found in faults.items():
        if found:
            raise InputError(
                f"The adapter in {name} does not fit: it holds {stored_adapter_name(found[0])} {fault}. "
                "Give the model and the tokenizer that it was trained with, as --model_name and --tokenizer_name."
            )
    # Under all the names of a tied tensor, since a pipeline stage may know only one.
    return {own: filled[tensor] for own, tensor in tensors.items() if tensor in filled}


def _unsupported(adapter: PeftConfig) -> str | None:
    if type(adapter) not in (LoraConfig, AdaptionPromptConfig):
        return type(adapter).__name__.removesuffix("Config")
    if (start := getattr(adapter, "init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"the initialisation {start}"
    return next((feature for feature in _UNSUPPORTED if getattr(adapter, feature, None)), None)


def _location(settings: LoadingSettings) -> str:
    name = str(settings.from_peft_checkpoint)
    return str(expanded(name)) if name.startswith("~") else name


@torch.no_grad()
def start_adapter(model: nn.Module, seed: int, saved: LazyTensors, device: torch.device) -> None:
    """As peft starts it, and the same in every layout; then with `saved`. All ranks call this, on loaded weights."""
    for name, parameter in model.named_parameters():
        if (whole := _drawn(name, parameter.shape, seed)) is not None:
            assign(parameter, whole)
    for module in model.modules():
        _start_from_base(module, device)
    for name, tensor in named_tensors(model).items():
        if name in saved:
            assign(tensor, saved[name].make())


def _drawn(name: str, shape: torch.Size, seed: int) -> torch.Tensor | None:
    """peft's distributions, drawn whole and from the tensor's name."""
    parts = set(name.split("."))
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
    if "lora_A" in parts:
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
    if parts & {"lora_embedding_B", "adaption_prompt"}:
        return torch.empty(shape).normal_(generator=generator)
    return torch.zeros(shape) if parts & {"lora_B", "lora_embedding_A", "adaption_gate"} else None


def _start_from_base(module: Any, device: torch.device) -> None:
    """What peft took from the base weights, which may have been empty then."""
    if isinstance(module, ModulesToSaveWrapper):
        originals = module.original_module.state_dict()
        for name, tensor in module.modules_to_save["default"].state_dict().items():
            local_part(tensor).copy_(local_part(originals[name]))
    elif isinstance(module, TrainableTokensLayer):
        rows = _whole_weight(module.base_layer, device)[module.token_indices["default"]]
        assign(module.trainable_tokens_delta["default"], rows)
        assign(module.trainable_tokens_original["default"], rows)
    elif isinstance(module, LoraLayer) and module.use_dora.get("default"):
        weight = _whole_weight(module.get_base_layer(), device)
        lengths = torch.linalg.vector_norm(weight, dim=0 if is_transposed(module) else 1, dtype=torch.float32)
        assign(module.lora_magnitude_vector.get_parameter("default.weight"), lengths)


def _whole_weight(layer: Any, device: torch.device) -> torch.Tensor:
    held: torch.Tensor = (layer.packed if isinstance(layer, QuantisedLinear) else layer.weight).detach()
    whole: torch.Tensor = held.to(device).full_tensor() if isinstance(held, DTensor) else held  # type: ignore[attr-defined]
    return layer.packing.unpack(whole, layer.packing.dtype) if isinstance(layer, QuantisedLinear) else whole
