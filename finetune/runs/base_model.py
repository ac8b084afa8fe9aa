"""What a run started from, so that a change to it is noticed. An adapter carries this record beside its weights."""

import functools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer
from transformers import PreTrainedTokenizerBase

from finetune.config.dataset_names import expanded
from finetune.config.schema import LoadingSettings
from finetune.data.cache import digest, file_digest
from finetune.errors import InputError, first_line
from finetune.model.loading import base_files, loading, model_location, saved_tokenizer
from finetune.private_apis import optional_file
from finetune.weights.reading import sampled_digest

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "base_model.json"

# Shows the rules that come before the vocabulary, whose spelling in the files depends on the libraries' versions.
_PROBE = "The Café's 12345 DOGS,  don't\n\n\tbark: ﬁne… 你好"


class BaseRecord(BaseModel):
    """The first release recorded only `fingerprint`."""

    format_version: int = FORMAT_VERSION
    fingerprint: str  # of the config and of samples of the weights
    weights: str | None = None  # of all their bytes
    tokenizers: tuple[str, ...] = ()  # as its files give it, and as it was trained with
    name: str | None = None  # the Hub id, or the folder's whole path
    rope_scaling: float | None = None  # which peft's own files cannot hold

    @model_serializer(mode="wrap")
    def _scaling_only_if_set(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "rope_scaling" or value}

    @classmethod
    def of(cls, settings: LoadingSettings, trained_with: PreTrainedTokenizerBase) -> Self:
        files, stored = base_files(settings), saved_tokenizer(settings.tokenizer_name or settings.model_name, settings)
        name = model_location(settings)
        with loading("weights", name):
            digests = {"fingerprint": sampled_digest(files), "weights": _whole_digest(files)}
        tokenizers = _tokenizer_digest(stored), _tokenizer_digest(trained_with)
        return cls(**digests, tokenizers=tokenizers, name=name, rope_scaling=settings.rope_scaling)

    @classmethod
    def beside(cls, adapter: Path) -> Self | None:
        if not (path := adapter / FILE_NAME).is_file():
            return None
        try:
            record = cls.model_validate_json(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {first_line(error)}. Use an intact copy, or remove it.") from error
        if record.format_version > FORMAT_VERSION:
            raise InputError(f"{path} is from a newer finetune. Upgrade to read it.")
        return record

    def save(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def has_weights_of(self, other: "BaseRecord") -> bool:
        return self.fingerprint == other.fingerprint and self.weights in (None, other.weights)

    def matches_files(self, settings: LoadingSettings) -> bool:
        files = base_files(settings)
        with loading("weights", model_location(settings)):
            return sampled_digest(files) == self.fingerprint and (
                not self.weights or _whole_digest(files) == self.weights
            )

    def matches_tokenizer(self, name: str, settings: LoadingSettings) -> bool:
        return not self.tokenizers or _tokenizer_digest(saved_tokenizer(name, settings)) in self.tokenizers


def scaling_of_adapter(name: str) -> float | None:
    """The --rope_scaling that the adapter in this folder, or on the Hub, was trained with."""
    folder = expanded(name)
    if not folder.is_dir():
        with suppress(OSError, ValueError):  # loading the adapter itself will say why
            found = optional_file(name, FILE_NAME)
            folder = Path(found).parent if found else folder
    record = BaseRecord.beside(folder)
    return record.rope_scaling if record else None


def check_starting_adapter(settings: LoadingSettings, now: BaseRecord) -> None:
    """Putting an adapter on another model may be meant. A model that has changed in place is not."""
    adapter = settings.from_peft_checkpoint
    if not adapter or not (then := BaseRecord.beside(expanded(adapter))):
        return
    has_tokenizer = not then.tokenizers or set(then.tokenizers) & set(now.tokenizers[:1])
    if then.has_weights_of(now) and has_tokenizer:
        return
    part = "tokenizer" if then.has_weights_of(now) else "weights or config"
    finding = f"The adapter in {adapter} was trained on other files than the {part} of {settings.model_name}."
    if then.name == now.name and not (part == "tokenizer" and settings.tokenizer_name):
        raise InputError(
            f"{finding} Give a copy of those files as --model_name. To go on with the changed ones, "
            f"remove {FILE_NAME} from the adapter's folder."
        )
    log.warning(finding)


def _whole_digest(files: list[Path]) -> str:
    with ThreadPoolExecutor(8) as threads:
        return digest(threads.map(lambda path: _digest_while_unchanged(path, _stamp(path)), files))


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@functools.cache
def _digest_while_unchanged(path: Path, _: tuple[int, ...]) -> str:
    """A command asks several times."""
    return file_digest(path)


def _tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges", ()) if backend else ()
    rules = [sorted(tokenizer.get_vocab().items()), [m if isinstance(m, str) else " ".join(m) for m in merges]]
    probed = tokenizer.encode(_PROBE, add_special_tokens=False)
    return digest([json.dumps([*rules, probed, tokenizer.bos_token_id, tokenizer.eos_token_id])])
