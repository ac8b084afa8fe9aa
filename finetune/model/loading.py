"""Loading a model's config, tokenizer, processor and weights, and saying why that failed."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub
from huggingface_hub import try_to_load_from_cache
from tokenizers import AddedToken
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from finetune.config.dataset_names import expanded
from finetune.config.schema import LoadingSettings
from finetune.data.prompt_format import FILE_NAME as PROMPT_FORMAT_FILE
from finetune.data.prompt_format import token_ids
from finetune.data.tokenizing.vision import Vision
from finetune.errors import InputError, first_line
from finetune.model.architectures import (
    auto_class,
    embedding_rows,
    is_multimodal,
    own_attention,
    sees_images,
    vocabulary_size,
)
from finetune.model.rope import lift_length_limit, stretch_positions
from finetune.model.stored_forms import is_mxfp4
from finetune.weights.reading import assign, weight_files

log = logging.getLogger(__name__)


def load_config(settings: LoadingSettings) -> PretrainedConfig:
    name = model_location(settings)
    if Path(name, "adapter_config.json").is_file():
        raise InputError(
            f"{name} holds an adapter, not a whole model. Give its base model as --model_name; "
            "to train the adapter further, add it as --from_peft_checkpoint."
        )
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give the folder that save_pretrained wrote, or a Hub id.")
    with loading("config", name):
        config: PretrainedConfig = AutoConfig.from_pretrained(name, **_options(name, settings))
    if sees_images(config) and settings.batching_strategy == "packing":
        raise InputError(f"{name} is a vision model, whose rows cannot be packed. Use --batching_strategy padding.")
    text = config.get_text_config() if is_multimodal(config) else config
    is_causal = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_text = is_causal and text.get_text_config() is text and getattr(text, "is_decoder", True)
    if not (is_text or sees_images(config)) or (text is not config and config.is_encoder_decoder):
        raise InputError(
            f"{name} is a {config.model_type} model, not a text-only causal language model. "
            "Choose one such as Llama, SmolLM, Qwen or Mistral, or for images Llama 3.2 Vision or SmolVLM."
        )
    if getattr(config, "quantization_config", None) and not is_mxfp4(config):
        raise InputError(f"{name} is quantised, and cannot be trained. Give the original model as --model_name.")
    if settings.rope_scaling:
        with quiet_transformers():
            stretch_positions(config, settings.rope_scaling, name)
    return config


def load_tokenizer(settings: LoadingSettings) -> PreTrainedTokenizerBase:
    tokenizer = saved_tokenizer(settings.tokenizer_name or settings.model_name, settings)
    adapter = settings.from_peft_checkpoint and _location(settings.from_peft_checkpoint)
    if adapter and not settings.tokenizer_name and Path(adapter, "tokenizer_config.json").is_file():
        its_own = saved_tokenizer(adapter, settings)
        if Path(adapter, PROMPT_FORMAT_FILE).is_file():  # a run's template is its data's prompt, not the model's
            its_own.chat_template = tokenizer.chat_template
        tokenizer = max(tokenizer, its_own, key=len)  # the adapter may have added tokens
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    for token in settings.add_tokens or ():
        if token not in special:
            # Not marked as special, since data that spells such a token is read as text, and decoding hides it.
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=False)])
        elif not settings.parse_special_tokens:
            raise InputError(
                f"--add_tokens names {token}, which is a special token already, so its spelling in your data is "
                "read as text. Add --parse_special_tokens, or choose another spelling."
            )
    return tokenizer


def saved_tokenizer(name: str, settings: LoadingSettings) -> PreTrainedTokenizerBase:
    name = _location(name)
    with loading("tokenizer", name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name, **_options(name, settings))
    # Without its files, transformers may hand back a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name} has no tokenizer files. Say where they are with --tokenizer_name.")
    return tokenizer


def load_model(settings: LoadingSettings, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    name = model_location(settings)
    with loading("weights", name):
        loaded: Any = auto_class(config).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            **_options(name, settings),
            use_kernels=False,  # by default it fetches code from the Hub, and runs that in place of some layers
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **own_attention(config),
        )
    model: PreTrainedModel = loaded[0]
    found = loaded[1]
    misshapen = [key for key, *_ in found["mismatched_keys"]]
    check_coverage(name, found["missing_keys"], misshapen, found["unexpected_keys"])
    return model


def check_coverage(origin: str, missing: Collection[str], misshapen: Collection[str], unused: Collection[str]) -> None:
    """A weight that no file fills would start random, and nothing else would show it."""
    if misshapen:
        raise InputError(
            f"{len(misshapen)} weights in {origin}, such as {min(misshapen)}, do not have the shape that the config "
            "gives them. Use the config.json that was saved with them."
        )
    if missing:
        raise InputError(
            f"The files of {origin} lack {len(missing)} of its weights, such as {min(missing)}. "
            "Download or save the model again."
        )
    if unused:
        log.warning(f"{len(unused)} weights in the files of {origin} are not part of the model, such as {min(unused)}.")


def model_files(settings: LoadingSettings) -> list[Path]:
    name = model_location(settings)
    with loading("weights", name):
        return weight_files(name, hub_revision(settings))


def base_files(settings: LoadingSettings) -> list[Path]:
    """The config, and the starting weights."""
    dcp_path, name = settings.fsdp_config.dcp_path, model_location(settings)
    files = sorted(expanded(dcp_path).glob("*.distcp")) if dcp_path else model_files(settings)
    with loading("weights", name):
        return [Path(str(cached_file(name, "config.json", revision=hub_revision(settings)))), *files]


def has_weights_at_hand(settings: LoadingSettings) -> bool:
    """Whether `model_files` would find them without a download."""
    name = model_location(settings)

    def local(file: str) -> str | None:
        found = (
            str(Path(name, file))
            if Path(name).is_dir()
            else try_to_load_from_cache(name, file, revision=settings.revision)
        )
        return found if isinstance(found, str) and Path(found).is_file() else None

    index = local("model.safetensors.index.json")
    with loading("weights", name):
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    return all(map(local, shards))


def fit_to_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make the model know all the tokenizer's tokens."""
    _make_saveable(model)
    rows = embedding_rows(model.config)
    if len(tokenizer) <= rows:
        return
    if rows != vocabulary_size(model.config):
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, and this model cannot grow beyond {rows:,}.")
    log.warning(f"The tokenizer has {len(tokenizer):,} tokens and the model {rows:,}, so the embeddings grow.")
    before = {name: parameter.shape for name, parameter in model.named_parameters()}
    with quiet_transformers():
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.shape != before.get(name):  # Gemma 4 has a third table, for its layers
            assign(parameter, grown(parameter.detach()[:rows], len(parameter)))


def _make_saveable(model: PreTrainedModel) -> None:
    """transformers loads a generation config that contradicts itself, and refuses to save it after training."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        log.warning("The model's generation config is inconsistent, so only its start and stop tokens are kept.")
        kept = {name: getattr(model.generation_config, name) for name in ("bos_token_id", "eos_token_id")}
        model.generation_config = GenerationConfig(**kept)


def grown(known: torch.Tensor, rows: int) -> torch.Tensor:
    """New tokens start as the mean of the known ones, which hardly moves the model's predictions."""
    mean = known.mean(0, dtype=torch.float32).to(known.dtype)
    return torch.cat([known, mean.expand(rows - len(known), *mean.shape)])


def model_location(settings: LoadingSettings) -> str:
    return _location(settings.model_name)


def hub_revision(settings: LoadingSettings) -> str | None:
    return None if expanded(settings.model_name).is_dir() else settings.revision


def _options(name: str, settings: LoadingSettings) -> dict[str, Any]:
    revision = hub_revision(settings) if name == settings.model_name else None
    return {"trust_remote_code": settings.trust_remote_code} | ({"revision": revision} if revision else {})


def hub_commit(settings: LoadingSettings) -> str | None:
    """The one that --revision means now. None for a folder."""
    if expanded(name := settings.model_name).is_dir():
        return None
    with loading("config", name):
        # The Hub's cache keeps a revision's files in a folder that is named after its commit.
        return Path(str(cached_file(name, "config.json", revision=settings.revision))).parent.name


def own_generation_config(settings: LoadingSettings) -> GenerationConfig | None:
    with suppress(OSError):
        return GenerationConfig.from_pretrained(model_location(settings), revision=hub_revision(settings) or "main")
    return None


def own_stop_tokens(settings: LoadingSettings, config: PretrainedConfig) -> set[int]:
    generation = own_generation_config(settings)
    return {
        *token_ids(config.get_text_config().eos_token_id),
        *token_ids(generation.eos_token_id if generation else None),
    }


def _location(name: str) -> str:
    """A Hub id as it is, and a folder by a path that an adapter's config can name from anywhere."""
    folder = expanded(name)
    return str(folder.absolute()) if folder.is_dir() else name


def load_processor(settings: LoadingSettings, tokenizer: PreTrainedTokenizerBase) -> Any:
    """It shares the tokenizer, which gets its chat template."""
    name = model_location(settings)
    with loading("processor", name):
        processor = AutoProcessor.from_pretrained(name, **_options(name, settings))
    if not hasattr(processor, "image_processor"):
        raise InputError(f"{name} has no image processor. Save its processor there too, with save_pretrained.")
    processor.tokenizer = tokenizer
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if "split_images" in settings.model_fields_set:
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = settings.split_images
        else:
            log.warning("--split_images has no effect on this model.")
    return processor


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bar or load report from every rank. What they would say is checked and said by us."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    """Turn a failure to load `part` of the model `name` into one message with the cause and the way out."""
    try:
        with quiet_transformers():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the Hub client, tokenizers and safetensors each raise types of their own
        raise InputError(f"Cannot load the {part} of {name}: {_explanation(error, part, name)}") from error


def _explanation(error: BaseException, part: str, name: str) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if "trust_remote_code" in str(error):
        return "it needs to run Python code that comes with it. If you trust that code, add --trust_remote_code."
    if part == "processor" and "torchvision" in str(error).lower():
        return "this transformers needs torchvision for it. Upgrade transformers, or install torchvision."
    if Path(name).is_dir() and part == "tokenizer" and not list(Path(name).glob("tokenizer*")):
        return "the folder has no tokenizer files. Say where they are with --tokenizer_name."
    if Path(name).is_dir():
        return f"{first_line(error)}\nThe folder should hold all that save_pretrained writes, undamaged."
    if caused_by(hub.GatedRepoError):
        return f"it is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
    if caused_by(hub.RevisionNotFoundError):
        return "it has no such branch, tag or commit. Correct --revision."
    if caused_by(hub.RepositoryNotFoundError, hub.HFValidationError):
        return "no folder and no Hub model has that name. Check the spelling; for a private model, run `hf auth login`."
    refusals = [cause.response.status_code for cause in causes if isinstance(cause, hub.HfHubHTTPError)]
    if {401, 403} & set(refusals):
        return (
            f"there is no folder {Path(name).absolute()}, and the Hub refused access. "
            "Check the spelling; for a gated or private model, run `hf auth login`."
        )
    if caused_by(hub.LocalEntryNotFoundError, hub.OfflineModeIsEnabled):
        return (
            "the Hub cannot be reached and there is no cached copy. "
            "Check the network and HF_HUB_OFFLINE, or give a local folder."
        )
    return f"{first_line(error)}\nCheck that it is a causal language model in transformers' format."


def tokenizer_and_vision(
    settings: LoadingSettings, config: PretrainedConfig
) -> tuple[PreTrainedTokenizerBase, Vision | None]:
    tokenizer = load_tokenizer(settings)
    lift_length_limit(tokenizer, config)
    return tokenizer, Vision(load_processor(settings, tokenizer)) if sees_images(config) else None
