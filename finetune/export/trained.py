"""A trained model without its values: built as training built it but on the meta device, with a plan to read it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft import PeftConfig, PeftModel
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.adapters.quantization import packings
from finetune.adapters.setup import add_adapter, saved_tensors
from finetune.adapters.targets import lora_config
from finetune.adapters.token_rows import check_rows_exist, has_unsaved_rows
from finetune.config.dataset_names import expanded
from finetune.config.flags import nested_values
from finetune.config.roles import Role
from finetune.config.schema import Settings
from finetune.config.verb_settings import ExportSettings
from finetune.errors import InputError
from finetune.export.pretrained import adapter_names
from finetune.model.architectures import freeze, saved_names, sees_images, vocabulary_size
from finetune.model.loading import (
    check_coverage,
    fit_to_tokenizer,
    grown,
    hub_revision,
    load_config,
    load_processor,
    load_tokenizer,
    loading,
    model_files,
    model_location,
)
from finetune.model.meta_loading import empty_model
from finetune.model.precision import DTYPES
from finetune.model.rope import lift_length_limit
from finetune.model.stored_forms import Assembly, assemblies
from finetune.private_apis import note_stored_names
from finetune.runs.stored import StoredRun
from finetune.weights.lazy import Lazy, LazyTensors, meta_tensor, named_tensors, stored_adapter_name, without_wrappers
from finetune.weights.merging import changes_of, merged, plain_name
from finetune.weights.quantised import Packing, kernels
from finetune.weights.reading import in_checkpoint, in_files, state_dict_prefix


@dataclass(frozen=True)
class Trained:
    origin: StoredRun
    base: Settings  # says where the config and the weights that were not trained come from
    base_dtype: torch.dtype | None  # what those were held in; None if no run says
    transformer: PreTrainedModel
    adapted: PeftModel | None
    tokenizer: PreTrainedTokenizerBase
    processor: Any  # what is saved beside the model: a vision model's processor, or the tokenizer
    stored_rows: int  # of the base model's embedding

    def plain_plan(self, dtype: torch.dtype | None, merged_dtype: torch.dtype | None = None) -> LazyTensors:
        """Every tensor under its plain name, the adapter merged. Tied names share one entry.

        `dtype` is for all of them, and `merged_dtype` only for those that an adapter changes.
        """
        if self.adapted is None:
            frozen_dtype = self.base_dtype if self.origin.is_checkpoint else dtype
            return _cast(self._filled(self._own_tensors(dtype), named_tensors(self.transformer), frozen_dtype), dtype)
        changes = changes_of(self.adapted)
        plan = self._filled(self._own_tensors(None), named_tensors(self.adapted), self.base_dtype)
        dtype = dtype or self.base_dtype or next(iter(plan.values())).meta.dtype
        for layer, packing in packings(self.adapted, self.base, self.base_dtype or dtype).items():
            plan[packing.weight_name(layer)] = _as_trained_on(plan[packing.weight_name(layer)], packing)
        plain = merged(plan, changes, merged_dtype or dtype)
        return plain if merged_dtype else _cast(plain, dtype)

    def adapter_plan(self, dtype: torch.dtype | None) -> LazyTensors:
        """The tensors of peft's file."""
        assert self.adapted is not None
        tensors, own = named_tensors(self.adapted), self._own_tensors(dtype)
        has_grown = has_unsaved_rows(self.transformer, self.stored_rows, self.tokenizer)
        names = {*adapter_names(self.adapted, has_grown), *own}
        plan = self._filled(own, {name: t for name, t in tensors.items() if name in names}, self.base_dtype)
        return {stored_adapter_name(name): lazy.to(dtype or lazy.meta.dtype) for name, lazy in plan.items()}

    def _own_tensors(self, dtype: torch.dtype | None) -> LazyTensors:
        """What the origin itself holds, by the names of the model."""
        path = self.origin.path
        if self.origin.is_checkpoint:
            stored = in_checkpoint(path, dtype).items()
            weights = {key.removeprefix("model."): lazy for key, lazy in stored if key.startswith("model.")}
            return self._brought_embeddings() | {without_wrappers(name): lazy for name, lazy in weights.items()}
        if self.adapted is None:
            return {}
        names = {stored_adapter_name(name): name for name in named_tensors(self.adapted)}
        in_file = in_files([path / "adapter_model.safetensors"], dtype)
        return {names.get(name, name): lazy for name, lazy in in_file.items()}

    def _brought_embeddings(self) -> LazyTensors:
        """The frozen tensors of the adapter that the run started from, which a checkpoint does not repeat."""
        if self.adapted is None or not self.origin.run.get("needs_first_adapter"):
            return {}
        tensors = named_tensors(self.adapted)
        saved = saved_tensors(self.adapted, self.base)
        return {name: lazy for name, lazy in saved.items() if not tensors[name].requires_grad}

    def _filled(self, own: LazyTensors, tensors: dict[str, torch.Tensor], dtype: torch.dtype | None) -> LazyTensors:
        """A source for each of the tensors: the origin's own if it has one, and otherwise the base model's."""
        path = self.origin.path
        if unknown := own.keys() - tensors.keys():
            raise InputError(
                f"{path} holds weights that its model does not have, such as {min(unknown)}. "
                "Give the model that the run started from as --model_name."
            )
        plan = _matched(tensors, own)
        wanted = {name: tensor for name, tensor in tensors.items() if name not in plan}
        if self._has_base and (lacking := [name for name, tensor in wanted.items() if tensor.requires_grad]):
            raise InputError(f"{path} lacks {len(lacking)} trained weights, such as {lacking[0]}. Use an intact copy.")
        plan |= self._from_base(wanted, dtype) if wanted else {}
        for name, tensor in tensors.items():
            if plan[name].meta.shape != tensor.shape:
                raise InputError(
                    f"{name} is stored with the shape {list(plan[name].meta.shape)}, and the config and the tokenizer "
                    f"give {list(tensor.shape)}. Give those of the run, as --model_name and --tokenizer_name."
                )
        return {name: plan[name] for name in tensors}

    @property
    def _has_base(self) -> bool:
        return self.origin.is_checkpoint or self.adapted is not None

    def _from_base(self, wanted: dict[str, torch.Tensor], dtype: torch.dtype | None) -> LazyTensors:
        stored = _base_tensors(self.base, dtype)
        if self._has_base:
            self.origin.check_base(self.base)
        note_stored_names(self.transformer, stored)
        saved = saved_names(self.transformer, {plain_name(name): tensor for name, tensor in wanted.items()})
        stored |= {plain: stored[old] for plain, old in saved.items() if old in stored}
        others = {plain_name(name): tensor for name, tensor in wanted.items() if plain_name(name) not in stored}
        shapes = {name: lazy.meta.shape for name, lazy in stored.items()}
        for name, assembly in assemblies(self.transformer, others, shapes, self.base.model_name).items():
            stored[name] = _assembled(assembly, others[name].shape, stored, dtype)
        plan = _matched(wanted, {name: stored[plain_name(name)] for name in wanted if plain_name(name) in stored})
        if missing := [plain_name(name) for name in wanted if name not in plan]:
            check_coverage(self.base.model_name, missing, misshapen=(), unused=())
        fitted = {lazy: self._with_new_rows(lazy, wanted[name]) for name, lazy in plan.items()}
        return {name: fitted[lazy] for name, lazy in plan.items()}

    def _with_new_rows(self, lazy: Lazy, tensor: torch.Tensor) -> Lazy:
        rows = vocabulary_size(self.transformer.config)
        if rows == self.stored_rows or (lazy.meta.shape[:1], tensor.shape[:1]) != ((self.stored_rows,), (rows,)):
            return lazy
        return Lazy.of(partial(grown, rows=rows), lazy)


def open_trained(origin: StoredRun, settings: ExportSettings) -> Trained:
    adapter = origin.adapter()
    base = _base_settings(origin, adapter, settings)
    if (origin.is_checkpoint or adapter) and not settings.model_name:
        origin.check_base_exists(base.model_name)
    try:
        config, tokenizer = load_config(base), load_tokenizer(base)
    except InputError as error:
        if origin.is_checkpoint or adapter:
            raise InputError(f"{error}\nIf the run's base model has moved, say where with --model_name.") from error
        raise
    # Where only its config is needed, the run's own Hub model is not downloaded just to be checked.
    if (origin.is_checkpoint or adapter) and (settings.model_name or Path(model_location(base)).is_dir()):
        origin.check_base(base)
    if origin.is_checkpoint or adapter:
        origin.check_tokenizer(base, is_given=bool(settings.tokenizer_name))
    stored_rows = vocabulary_size(config)
    base_dtype = DTYPES[origin.run["execution"]["weights"]] if origin.run else None
    with loading("architecture", base.model_name):
        transformer = empty_model(base, config, torch.float32)
    if (origin.path / "generation_config.json").is_file():
        with loading("generation config", str(origin.path)):
            transformer.generation_config = GenerationConfig.from_pretrained(origin.path)
    fit_to_tokenizer(transformer, tokenizer)
    lift_length_limit(tokenizer, config)
    processor = load_processor(base, tokenizer) if sees_images(config) else tokenizer
    if origin.prompt_format:
        origin.prompt_format.apply(tokenizer, transformer.generation_config)
    processor.chat_template = tokenizer.chat_template
    freeze(transformer, base)
    adapted = None
    if adapter := adapter or (
        lora_config(base.lora_config) if base.use_peft else None
    ):  # older checkpoints have only settings
        check_rows_exist(adapter, tokenizer)
        adapter.base_model_name_or_path, adapter.revision = model_location(base), hub_revision(base)
        with loading("adapter", str(origin.path)):
            adapted = add_adapter(transformer, adapter)
    return Trained(origin, base, base_dtype, transformer, adapted, tokenizer, processor, stored_rows)


def _cast(plan: LazyTensors, dtype: torch.dtype | None) -> LazyTensors:
    cast_once = {lazy: lazy.to(dtype) if dtype and lazy.meta.is_floating_point() else lazy for lazy in plan.values()}
    return {name: cast_once[lazy] for name, lazy in plan.items()}


def _assembled(assembly: Assembly, shape: torch.Size, stored: LazyTensors, dtype: torch.dtype | None) -> Lazy:
    of_parts = stored[next(iter(assembly.parts))].meta.dtype
    meta = meta_tensor(shape, dtype or (of_parts if of_parts.is_floating_point else torch.bfloat16))

    def make() -> torch.Tensor:
        whole = torch.empty_like(meta, device="cpu")
        assembly.fill(whole, 0, lambda name, _: stored[name].make())
        return whole

    return Lazy(meta, make)


def _as_trained_on(weight: Lazy, packing: Packing) -> Lazy:
    """A QLoRA adapter has learned the errors of quantisation too, so it is merged into weights that have them."""
    kernels()
    return Lazy(weight.meta.float(), lambda values: packing.unpack(packing.pack(values)), (weight,))


def _matched(tensors: dict[str, torch.Tensor], stored: LazyTensors) -> LazyTensors:
    """Tied names share an entry, unless both are stored and differ. from_pretrained does the same."""
    first = {tensors[name]: stored[name] for name in reversed(tensors) if name in stored}
    plan = {name: first[tensor] for name, tensor in tensors.items() if tensor in first}
    for name, lazy in stored.items():
        if lazy is not plan[name] and _digest(lazy) != _digest(plan[name]):
            plan[name] = lazy
    return plan


def _digest(lazy: Lazy) -> bytes:
    """Compares two tensors without holding both."""
    return xxhash.xxh3_128_digest(lazy.make().view(-1).view(torch.uint8).numpy().data)


def _base_settings(origin: StoredRun, adapter: PeftConfig | None, settings: ExportSettings) -> Settings:
    stored, values = origin.settings(Role.MODEL), origin.settings(Role.TOKENIZER)
    if origin.is_checkpoint:
        values |= stored
    elif adapter:  # whose folder says the rest itself
        kept = ("use_peft", "quantization", "fsdp_config", "rope_scaling")
        values |= {name: stored[name] for name in stored if name.startswith(kept)}
        values["model_name"] = adapter.base_model_name_or_path or stored.get("model_name")
        values["revision"] = adapter.revision
    elif settings.model_name:
        raise InputError(f"{origin.path} holds a whole model, which needs no base. Leave out --model_name.")
    else:
        values["model_name"] = str(origin.path)
    if not settings.tokenizer_name and (tokenizer := origin.saved_tokenizer()):
        values["tokenizer_name"] = str(tokenizer)
    values |= settings.model_dump(include={"model_name", "tokenizer_name", "trust_remote_code"}, exclude_none=True)
    if settings.model_name not in (None, stored.get("model_name")):
        values.pop("revision", None)
    if not values["model_name"]:
        raise InputError(f"The adapter in {origin.path} does not name its base model. Give it as --model_name.")
    # Every model allows padding.
    values |= {"enable_fsdp": "fsdp_config.dcp_path" in values, "batching_strategy": "padding"}
    return Settings.model_validate(nested_values(values))


def _base_tensors(base: Settings, dtype: torch.dtype | None) -> LazyTensors:
    if not base.fsdp_config.dcp_path:
        return in_files(model_files(base), dtype)
    stored = in_checkpoint(expanded(base.fsdp_config.dcp_path), dtype)
    prefix = state_dict_prefix(stored)
    return {key.removeprefix(prefix): lazy for key, lazy in stored.items() if key.startswith(prefix)}
