"""From settings to the samples of training and evaluation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.config.data_settings import FormatSettings
from finetune.config.dataset_names import name_of
from finetune.config.schema import SampleSettings
from finetune.data.cache import SourceReport, TokenCache
from finetune.data.conversion import AnyRecogniser, Conversion
from finetune.data.custom import CustomDataset
from finetune.data.formats.preferences import PreferenceRecogniser
from finetune.data.formats.prompts import PromptsRecogniser
from finetune.data.formats.recognition import Recogniser
from finetune.data.formatting import Formatted
from finetune.data.locating import Located, check_flags_are_used, locate
from finetune.data.prompt_format import PromptFormat
from finetune.data.samples import Integers, Samples
from finetune.data.sources import Source
from finetune.data.tokenizing.encoder import Encoder
from finetune.data.tokenizing.vision import Vision
from finetune.errors import InputError
from finetune.grading.functions import load_function

_HOLD_OUT_SHARE = 0.05
_HOLD_OUT_MOST = 1000
_LONGEST_EPOCH = 200_000_000


class Part(NamedTuple):
    """One source's samples, each once."""

    report: SourceReport
    used: Samples
    held_out: Samples | None = None
    repeats: float = 1.0  # how often an epoch holds each, on average


@dataclass(frozen=True)
class Splits:
    train: Samples
    evaluation: Samples | None
    train_parts: list[Part]
    eval_parts: list[Part]

    @property
    def prompt_format(self) -> PromptFormat:
        """That of the first source with a prompt. It stops at the end token of each."""
        reports = [part.report for part in self.train_parts]
        formats = [found for report in reports for found in report.formats]
        stops = [token for found in formats for token in found.stop_tokens]
        stops += [token for report in reports for token in report.stop_tokens]
        first = next((found for found in formats if found.chat_template), formats[0])
        return first.model_copy(update={"stop_tokens": tuple(dict.fromkeys(stops))})


def load_splits(
    settings: SampleSettings, tokenizer: PreTrainedTokenizerBase, date: str, vision: Vision | None = None
) -> Splits:
    evaluates, custom = settings.run_validation, _custom_dataset(settings, tokenizer, vision)
    own = [locate(entry, settings, custom, for_evaluation=False) for entry in settings.sources]
    given = [locate(entry, settings, custom, for_evaluation=True) for entry in settings.eval_sources if evaluates]
    check_flags_are_used(own + given, settings)
    train_sources = [located.train() for located in own]
    eval_sources = [located.evaluation() for located in given]
    if evaluates and not given:
        eval_sources = [located.validation() for located in own if located.validation]

    # Built only now, since a custom dataset's function may add tokens.
    loader = _Loader(settings, Encoder(tokenizer, settings, date, vision))
    parts = [loader.part(source) for source in train_sources]
    if evaluates and not given:
        parts = list(map(loader.holding_out, parts, own, settings.sources))
    eval_parts = [loader.part(source) for source in eval_sources]
    train, repeats = mixed([part.used for part in parts], settings.dataset_weights, settings.seed)
    evaluation = [part.used for part in eval_parts] + [part.held_out for part in parts if part.held_out]
    parts = [part._replace(repeats=times) for part, times in zip(parts, repeats, strict=True)]
    return Splits(train, Samples.joined(evaluation) if evaluation else None, parts, eval_parts)


def load_evaluation(settings: SampleSettings, encoder: Encoder) -> tuple[Samples, list[Part]]:
    """The evaluation samples alone. The training data is read only if they are held out of it.

    The parts are those of validation splits, and there are none if any samples were held out.
    """
    if not settings.eval_sources:
        splits = load_splits(settings, encoder.tokenizer, encoder.date or "", encoder.vision)
        if splits.evaluation is None:
            raise InputError("The run had no evaluation data. Give some as --dataset.")
        return splits.evaluation, [] if any(part.held_out for part in splits.train_parts) else splits.eval_parts
    custom, loader = _custom_dataset(settings, encoder.tokenizer, encoder.vision), _Loader(settings, encoder)
    parts = [
        loader.part(locate(entry, settings, custom, for_evaluation=True).evaluation())
        for entry in settings.eval_sources
    ]
    return Samples.joined([part.used for part in parts]), parts


def _custom_dataset(
    settings: SampleSettings, tokenizer: PreTrainedTokenizerBase, vision: Vision | None
) -> Callable[[], CustomDataset]:
    """The user's file is run once, and only if a source needs it."""
    processor = vision.processor if vision else tokenizer
    return functools.cache(lambda: CustomDataset(settings.recipe("custom_dataset"), processor, vision is not None))


class _Loader:
    def __init__(self, settings: SampleSettings, encoder: Encoder) -> None:
        self._settings, self._encoder = settings, encoder
        self._recogniser: AnyRecogniser = Recogniser(settings, encoder.vision is not None)
        if settings.reads_preferences:
            self._recogniser = PreferenceRecogniser(settings, settings.objective)
        elif settings.reads_prompts:
            self._recogniser = PromptsRecogniser(settings)
        self._formatting = settings.formatting_func and load_function(settings.formatting_func, "formatting_func")
        self._cache = TokenCache(settings.cache_dir, settings.cache_size)
        flags = {*FormatSettings.model_fields, "skip_bad_rows", "dataset_config", "encoding", "column_names"}
        choices = settings.model_dump_json(include=flags)
        self._recipe = (choices, f"{type(self._recogniser).__name__} {settings.reads_pairs}", encoder.identity())

    def part(self, source: Source) -> Part:
        source = Formatted(source.name, source, self._formatting) if self._formatting else source
        conversion = Conversion(source, self._recogniser, self._encoder, self._settings.skip_bad_rows)
        store, report = self._cache.get((source.name, *self._recipe), source.content_digest(), conversion.run)
        return Part(report, Samples([store]))

    def holding_out(self, part: Part, located: Located, entry: Any) -> Part:
        if located.validation:
            return part
        aside = held_out(
            part.used.column("unit"),
            self._settings.seed,
            name_of(entry) != "alpaca_dataset",
            self._settings.holdout_size,
        )
        if not aside.any():
            return part
        return Part(part.report, part.used.select(np.flatnonzero(~aside)), part.used.select(np.flatnonzero(aside)))


def held_out(units: Integers, seed: int, capped: bool, size: float | None = None) -> NDArray[np.bool_]:
    """For each sample, whether it is. A lone unit stays in training."""
    numbers = np.cumsum(np.diff(units, prepend=units[0]) != 0)
    total = int(numbers[-1]) + 1
    count = min(max(round(total * _HOLD_OUT_SHARE), 1), _HOLD_OUT_MOST if capped else total, total - 1)
    if size and size >= total:
        raise InputError(f"--holdout_size {size:g} leaves none of a source's {total:,} rows to train on. Lower it.")
    if size:
        count = min(int(size) if size >= 1 else max(round(total * size), 1), total - 1)
    return np.isin(numbers, np.random.default_rng(seed).permutation(total)[:count])


def mixed(parts: Sequence[Samples], weights: Sequence[float], seed: int) -> tuple[Samples, list[float]]:
    """The shortest epoch in which each part has its share and no sample is left out, and each part's repeats."""
    if not weights:
        return Samples.joined(parts), [1.0] * len(parts)
    scale = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
    if scale * sum(weights) > max(_LONGEST_EPOCH, sum(map(len, parts))):
        raise InputError(
            f"--dataset_weights make an epoch of {scale * sum(weights):.3g} samples. Bring them nearer to each other."
        )
    repeated = []
    for number, (part, weight) in enumerate(zip(parts, weights, strict=True)):
        whole, rest = divmod(max(round(scale * weight), len(part)), len(part))
        once_more = np.sort(np.random.default_rng([seed, number]).permutation(len(part))[:rest])
        repeated.append(part.select(np.concatenate([np.tile(np.arange(len(part)), whole), once_more])))
    return Samples.joined(repeated), [len(more) / len(part) for more, part in zip(repeated, parts, strict=True)]
