"""A model or an adapter as `from_pretrained` reads it. The final save and the export command both write it here."""

import copy
import functools
import json
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import safetensors.torch
import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from finetune.config.flags import as_flags
from finetune.config.schema import LoadingSettings
from finetune.data.prompt_format import PromptFormat
from finetune.errors import InputError, TrainingError, first_line
from finetune.export.older_configs import add_version_4_keys
from finetune.files import flush_files, move_files, staging_in
from finetune.model.architectures import ARCHITECTURES, idle_modules, is_multimodal, saved_names
from finetune.model.loading import has_weights_at_hand, model_files
from finetune.parallel.world import World
from finetune.private_apis import expected_leftovers, optional_file, revert_weight_conversion
from finetune.weights.gather import Gatherer
from finetune.weights.lazy import (
    Lazy,
    LazyTensors,
    named_tensors,
    rows_per_block,
    stored_adapter_name,
    stream,
    without_wrappers,
)
from finetune.weights.reading import in_files

log = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9


_BYTES_PER_GATHER = 2**28
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

Tensors = Iterator[tuple[str, torch.Tensor]]  # those of a plan, in its order


def ties_of(model: PreTrainedModel) -> dict[str, str]:
    """The names that repeat another's tensor, such as the head's, with that other name."""
    return dict(model.all_tied_weights_keys)


def without_repeats(plan: LazyTensors, ties: Mapping[str, str]) -> LazyTensors:
    return {name: lazy for name, lazy in plan.items() if name not in ties or plan.get(ties[name]) is not lazy}


def in_stored_form(plan: LazyTensors, model: PreTrainedModel) -> LazyTensors:
    """Some models, such as those with experts, are stored under other names and shapes than they compute with."""
    layers: dict[str, LazyTensors] = {}
    for name, lazy in plan.items():
        layer = re.match(r".*?\.[0-9]+\.", name)
        layers.setdefault(layer[0] if layer else name, {})[name] = lazy
    stored: LazyTensors = {}
    for tensors in layers.values():
        metas = revert_weight_conversion(model, {name: lazy.meta for name, lazy in tensors.items()})
        if metas.keys() == tensors.keys() and all(metas[name] is lazy.meta for name, lazy in tensors.items()):
            stored |= tensors
        else:
            convert = partial(_converted, model, list(tensors), {})
            stored |= {name: Lazy(meta, partial(convert, name), (*tensors.values(),)) for name, meta in metas.items()}
    return stored


def _converted(
    model: PreTrainedModel, names: list[str], pending: dict[str, torch.Tensor], name: str, *tensors: torch.Tensor
) -> torch.Tensor:
    if name not in pending:
        pending |= revert_weight_conversion(model, dict(zip(names, tensors, strict=True)))
    return pending.pop(name)


def unused_tensors(model: PreTrainedModel, base: LoadingSettings, plan: LazyTensors) -> LazyTensors:
    """What transformers skips in the base's files, and a server may want: Qwen3.5's head for drafting, say."""
    is_known = model.config.model_type in ARCHITECTURES or is_multimodal(model.config)  # others' patterns are loose
    if not (is_known and (patterns := expected_leftovers(model))):
        return {}
    with suppress(InputError):
        if has_weights_at_hand(base):
            stored, is_skipped = in_files(model_files(base), None), re.compile("|".join(patterns)).search
            return {name: lazy for name, lazy in stored.items() if is_skipped(name) and name not in plan}
    log.warning(f"The files of {base.model_name} are not at hand, so any tensors that only servers use are left out.")
    return {}


def write_model(
    folder: Path,
    model: PreTrainedModel,
    plan: LazyTensors,
    tensors: Tensors,
    always_index: bool = False,
    revision: str | None = None,
) -> None:
    """`revision` is that of the base. `model` gives the configs, and `plan` has a tied weight once."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    floats = (lazy.meta for lazy in plan.values() if lazy.meta.is_floating_point() and lazy.meta.element_size() > 1)
    sizes: dict[torch.dtype, int] = {}
    for meta in floats:
        sizes[meta.dtype] = sizes.get(meta.dtype, 0) + meta.numel()
    config.dtype = max(sizes, key=sizes.__getitem__, default=config.dtype)
    tied = saved_names(model, dict.fromkeys(model.get_expanded_tied_weights_keys(), torch.empty(0)))
    if getattr(config, "tie_word_embeddings", False) and plan.keys() & {*tied, *tied.values()}:
        # The head has values of its own, which a tie would discard.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)  # type: ignore[arg-type]
    config.save_pretrained(folder)
    add_version_4_keys(folder / "config.json")
    model.generation_config.save_pretrained(folder)
    if idle_modules(model):
        _copy_processor(str(model.config.name_or_path), revision, folder)
    write_shards(folder, plan, tensors, always_index)


def _copy_processor(base: str, revision: str | None, folder: Path) -> None:
    """A run on text never loads it, and the model needs it to see and hear as before."""
    try:
        for name in _PROCESSOR_FILES:
            if found := optional_file(base, name, revision):
                (folder / name).write_bytes(Path(found).read_bytes())
    except OSError as error:
        log.warning(f"Copy {' and '.join(_PROCESSOR_FILES[:2])} from {base} to the model: {first_line(error)}")


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        if "(os error" in str(error):
            raise OSError(str(error)) from error
        raise
    # The same class, by the name that transformers 4 knows too.
    path = folder / "tokenizer_config.json"
    text = path.read_text(encoding="utf-8")
    path.write_text(
        text.replace('_class": "TokenizersBackend"', '_class": "PreTrainedTokenizerFast"'), encoding="utf-8"
    )


def adapter_names(model: PeftModel, embeddings_grew: bool) -> list[str]:
    """Which of this rank's tensors belong in the adapter's file."""
    grown: set[torch.Tensor] = set()
    for find in (model.get_input_embeddings, model.get_output_embeddings) if embeddings_grew else ():
        with suppress(AttributeError, NotImplementedError):  # another pipeline stage has it
            grown.update(nn.Module.parameters(find()))
    # peft stores the trained rows of a tied embedding once, and has no use for what modules_to_save replaces.
    tied = [
        f"{without_wrappers(name)}.trainable_tokens_"
        for name, layer in model.named_modules()
        if getattr(layer, "tied_adapter", None)
    ]
    return [
        name
        for name, tensor in named_tensors(model).items()
        if (tensor.requires_grad or tensor in grown or ".lora_" in name or ".modules_to_save." in name)
        and not (name.startswith(tuple(tied)) or ".original_module." in name)
    ]


def write_adapter(folder: Path, model: PeftModel, plan: LazyTensors, tensors: Tensors) -> None:
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    config.save_pretrained(str(folder))
    model.generation_config.save_pretrained(folder)
    write_file(folder / "adapter_model.safetensors", plan, tensors)


def warn_of_bare_adapter(base: LoadingSettings, folder: object) -> None:
    if base.rope_scaling:
        log.warning(
            f"peft's files cannot hold --rope_scaling {base.rope_scaling:g}. finetune applies it to this adapter, and "
            "peft or a server would not. For those, merge it: "
            f"finetune export {as_flags({'checkpoint': folder, 'output_dir': f'{folder}-merged'})}"
        )


def write_shards(folder: Path, plan: LazyTensors, tensors: Tensors, always_index: bool) -> None:
    shards: list[LazyTensors] = [{}]
    size = 0
    for name, lazy in plan.items():
        if shards[-1] and size + lazy.meta.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = lazy
        size += lazy.meta.nbytes
    if len(shards) == 1 and not always_index:
        write_file(folder / "model.safetensors", plan, tensors)
        return
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        write_file(folder / file, shard, tensors)
    index = {
        "metadata": {
            "total_parameters": sum(lazy.meta.numel() for lazy in plan.values()),
            "total_size": sum(lazy.meta.nbytes for lazy in plan.values()),
        },
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def write_file(path: Path, plan: LazyTensors, tensors: Tensors) -> None:
    """Takes as many tensors as the plan has, one at a time. The library would want all of them in memory at once."""
    entries, starts, end = {}, {}, 0
    # The widest dtypes come first, so that every tensor is aligned. The order of arrival leaves no trace.
    for name in sorted(plan, key=lambda name: (-plan[name].meta.element_size(), name)):
        meta = plan[name].meta
        starts[name], end = end, end + meta.nbytes
        entries[name] = {"dtype": _spelling(meta.dtype), "shape": list(meta.shape), "data_offsets": [starts[name], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in plan:
            name, tensor = next(tensors)
            file.seek(8 + len(header) + starts[name])
            for block in blocks_of(tensor):
                refuse_overflow(name, block, "Use bf16 or fp32.")
                file.write(block.view(-1).view(torch.uint8).numpy().data)
                del block
            del tensor  # before the next one is made


def blocks_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A few rows at a time, in host memory."""
    rows = torch.atleast_1d(tensor)
    return (block.cpu() for block in rows.split(rows_per_block(rows)) if block.numel())


def refuse_overflow(name: str, block: torch.Tensor, remedy: str) -> None:
    """Only a buffer, such as a bound, may be infinite on purpose."""
    is_checked = block.dtype == torch.float16 or name.endswith(("weight", "bias"))
    if not (is_checked and block.is_floating_point() and block.element_size() > 1):
        return
    if not torch.stack(block.aminmax()).isfinite().all():
        if block.dtype == torch.float16:
            raise InputError(f"{name} has values that fp16 cannot hold. {remedy}")
        raise TrainingError(f"{name} is not finite, so the run has diverged. Use an earlier checkpoint.")


@functools.cache
def _spelling(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"sample": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[8:])["sample"]["dtype"])


def save_final_model(
    model: PreTrainedModel | PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt_format: PromptFormat,
    folder: Path,
    embeddings_grew: bool,
    world: World,
    before_moving: Callable[[Path], None] = lambda _: None,
    base: LoadingSettings | None = None,
) -> None:
    """All ranks call this. The first writes the tensors as they are gathered, so none holds the whole model.

    `before_moving` gets the hidden folder in which the files are ready.
    """
    gatherer = Gatherer(named_tensors(model), world)
    if isinstance(model, PeftModel):
        names = {name for own in world.gather(adapter_names(model, embeddings_grew)) for name in own}
        plan = {stored_adapter_name(name): lazy for name, lazy in gatherer.plan.items() if name in names}
    else:
        plan = in_stored_form(_tied_once(gatherer.plan, model, world), model)
    tensors = stream(plan, gatherer.fetch, _BYTES_PER_GATHER)

    def save() -> None:
        try:
            with ExitStack() as stack:
                try:
                    if not world.is_main:
                        return
                    staging = stack.enter_context(staging_in(folder))
                    write_tokenizer(staging, tokenizer)
                    prompt_format.save(staging)
                    if isinstance(model, PeftModel):
                        write_adapter(staging, model, plan, tensors)
                        if base:
                            warn_of_bare_adapter(base, folder)
                    else:
                        unused = unused_tensors(model, base, plan) if base else {}
                        write_model(
                            staging,
                            model,
                            plan | unused,
                            chain(tensors, stream(unused)),
                            revision=base.revision if base else None,
                        )
                finally:
                    deque(tensors, maxlen=0)  # every rank takes part in every gather, even after a failed write
                before_moving(staging)
                flush_files(staging)
                move_files(staging, folder)
        except OSError as error:
            raise TrainingError(
                f"Cannot save the model in {folder}: {first_line(error)}. "
                "If the disk is full, free some space, and run again with --resume_from_checkpoint auto."
            ) from error

    world.on_each(save)


def _tied_once(plan: LazyTensors, model: PreTrainedModel, world: World) -> LazyTensors:
    """A tie holds unless some rank has both ends as separate tensors. Pipeline stages have one end each."""
    own = {name: tensor for name, tensor in named_tensors(model).items() if not tensor.is_meta}
    ties = ties_of(model)
    apart = [name for name, source in ties.items() if {name, source} <= own.keys() and own[name] is not own[source]]
    broken = {name for found in world.gather(apart) for name in found}
    return without_repeats(plan | {name: plan[source] for name, source in ties.items() if name not in broken}, ties)
