"""From settings to the training and evaluation loaders, with an account of every row."""

import logging
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from finetune.config.paths import RECIPES
from finetune.config.schema import Settings
from finetune.data.batchers import row_tokens
from finetune.data.encoding import Encoder
from finetune.data.formats import examples_of
from finetune.data.loader import BatchLoader
from finetune.data.report import SourceReport
from finetune.data.samples import Samples
from finetune.data.schedule import Batching, Schedule
from finetune.data.sources import read_source
from finetune.errors import InputError
from finetune.tracking.console import counted

log = logging.getLogger(__name__)

_HOLD_OUT_SHARE = 0.05
_HOLD_OUT_MOST = 1000


@dataclass(frozen=True)
class Splits:
    train: Samples
    evaluation: Samples | None
    reports: list[SourceReport]

    def describe(self) -> dict[str, Any]:
        return {
            "fingerprint": self.train.fingerprint(),
            "sources": [asdict(report) for report in self.reports],
        }


def load_splits(settings: Settings, encoder: Encoder) -> Splits:
    train, report = _load(settings.dataset, "train", settings, encoder)
    if not settings.run_validation:
        return Splits(train, None, [report])
    if settings.eval_dataset or settings.dataset in RECIPES:
        evaluation, eval_report = _load(settings.eval_dataset or settings.dataset, "validation", settings, encoder)
        return Splits(train, evaluation, [report, eval_report])
    if len(train) == 1:
        log.warning(f"{report.source} has one usable row, so none is held out and nothing is evaluated.")
        return Splits(train, None, [report])
    held_out = min(max(round(len(train) * _HOLD_OUT_SHARE), 1), _HOLD_OUT_MOST)
    log.info(
        f"Holding out {held_out:,} of {counted(len(train), 'row')} for evaluation. "
        "To train on all, give --eval_dataset or --run_validation false."
    )
    order = np.random.default_rng(settings.seed).permutation(len(train))
    return Splits(train.select(np.sort(order[held_out:])), train.select(np.sort(order[:held_out])), [report])


def build_loaders(
    splits: Splits, settings: Settings, rows_per_step: int, pad_token_id: int, rank: int, ranks: int
) -> tuple[BatchLoader, BatchLoader | None]:
    def build(name: str, samples: Samples, batch_size: int, rows_per_step: int, seed: int | None) -> BatchLoader:
        batching = Batching(_style(settings), settings.context_length, rows_per_step, settings.drop_last, seed)
        schedule = Schedule(samples.lengths, batching)
        if not schedule.steps_per_epoch:
            raise InputError(
                f"--drop_last leaves no {name.lower()} data: it does not fill {counted(rows_per_step, 'row')}. "
                "Leave out --drop_last, or lower the batch size or --context_length."
            )
        _log_schedule(name, samples, schedule)
        return BatchLoader(samples, schedule, batch_size, pad_token_id, rank, ranks)

    train = build("Training", splits.train, settings.batch_size_training, rows_per_step, settings.seed)
    if splits.evaluation is None:
        return train, None
    return train, build("Evaluation", splits.evaluation, settings.val_batch_size, settings.val_batch_size * ranks, None)


def _style(settings: Settings) -> Literal["padding", "whole", "concat"]:
    return "padding" if settings.batching_strategy == "padding" else settings.packing_style


def _load(
    source: str, split: Literal["train", "validation"], settings: Settings, encoder: Encoder
) -> tuple[Samples, SourceReport]:
    table = read_source(source, split, settings.samsum_dataset)
    report = SourceReport(table.name, len(table.rows))
    examples = examples_of(table, encoder.prompt_format, report)
    limit = None if _style(settings) == "concat" else settings.context_length
    samples = Samples(encoder.samples(examples, limit, report))
    if not len(samples):
        remedy = "Raise --context_length." if examples else "Fill in both columns."
        raise InputError(f"{table.name} has no usable row: {'; '.join(report.skipped)}. {remedy}")
    report.warn()
    return samples, report


def _log_schedule(name: str, samples: Samples, schedule: Schedule) -> None:
    rows = schedule.epoch(0)
    tokens, used = int(samples.lengths.sum()), sum(map(row_tokens, rows))
    line = f"{name} data: {counted(len(samples), 'sample')}, {tokens:,} tokens, {samples.target_count:,} with loss"
    if schedule.batching.style != "padding":
        line += f", in {counted(len(rows), 'pack')} ({used / len(rows) / schedule.batching.context_length:.1%} full)"
    if cuts := sum(row[0].start > 0 for row in rows):
        line += f" with {counted(cuts, 'cut')} through a sample"
    log.info(line + ".")
    if used < tokens:
        log.warning(f"--drop_last leaves out {tokens - used:,} of these tokens.")
