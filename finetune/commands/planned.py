"""What is settled about a run before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig
from transformers import PretrainedConfig

from finetune.config.schema import Settings
from finetune.data.overview import (
    describe_lengths,
    describe_preferences,
    describe_repetition,
    describe_schedule,
    describe_sources,
)
from finetune.data.preparation import Splits
from finetune.data.samples import Samples
from finetune.data.schedule import Schedule
from finetune.data.tokenizing.encoder import Encoder
from finetune.evaluation.answering import HeldOutRows
from finetune.grading.metrics import Metrics
from finetune.grading.rewards import Rewards
from finetune.model.precision import Precision
from finetune.parallel.world import World
from finetune.training.loop import Cadence

_ROW_COUNTS = ("rows_read", "rows_used", "rows_skipped", "rows_truncated", "rows_held_out")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    world: World
    config: PretrainedConfig
    precision: Precision
    adapter: PeftConfig | None
    encoder: Encoder
    splits: Splits
    train: Schedule
    evaluation: Schedule | None
    cadence: Cadence
    other_model: tuple[Settings, PretrainedConfig] | None  # --reference_model, or the teacher
    rewards: Rewards | None
    reward_trial: list[dict[str, Any]]
    metrics: Metrics
    labels: list[str]
    choices: Sequence[dict[str, Any]] = ()  # of --auto

    def held_out_rows(self, samples: Samples) -> HeldOutRows:
        return HeldOutRows(samples, self.encoder.tokenizer, self.settings, self.metrics, self.labels)

    def describe(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        splits, sources = self.splits, describe_sources(self.splits, most_places=None)
        return {
            **{key: sum(source[key] for source in sources if source["role"] == "train") for key in _ROW_COUNTS},
            **describe_schedule(splits.train, self.train),
            "steps": self.cadence.total_steps,
            "steps_per_epoch": self.cadence.steps_per_epoch,
            "rows_per_step": self.train.batching.rows_per_step,
            "lengths": describe_lengths(splits.train),
            **describe_repetition(splits),
            **({"preferences": describe_preferences(splits.train)} if self.settings.reads_preferences else {}),
            **(
                {"reward_trial": self.reward_trial, "num_generations": self.settings.num_generations}
                if self.rewards
                else {}
            ),
            "run_validation": self.settings.run_validation,
            "evaluation": splits.evaluation
            and self.evaluation
            and describe_schedule(splits.evaluation, self.evaluation),
            "sources": sources,
            **({"auto": self.choices} if self.choices else {}),
        }
