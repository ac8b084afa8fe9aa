"""Scoring a reopened run's models on the same samples, as its objective would, with a result for each sample."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from finetune.build import BuiltModel
from finetune.data.loader import BatchLoader, MediaLoader
from finetune.data.schedule import Batching, Schedule
from finetune.data.tokenizing.vision import Media
from finetune.evaluation.answering import HeldOutAnswers, HeldOutRows
from finetune.evaluation.evaluator import sample_losses
from finetune.evaluation.metrics import Scores
from finetune.evaluation.preferences import log_probs_of, with_rewards
from finetune.evaluation.rewards import reward_scores
from finetune.forward.execution import inference_execution
from finetune.forward.self_check import choose_forward
from finetune.generation.generator import Generator
from finetune.generation.rollouts import Rollouts
from finetune.generation.sampling import Sampling
from finetune.grading.rewards import Rewards
from finetune.objectives.base import load_objective
from finetune.objectives.preference import Preference
from finetune.objectives.scoring import SequenceScorer
from finetune.parallel.context import context_group
from finetune.runs.loading import Reopened

_ROWS_AT_ONCE = 4


class Scored(NamedTuple):
    scores: Scores
    log_probs: dict[int, float]  # of judged answers, whose scores have to wait for the reference's


class StoredScorer:
    def __init__(self, opened: Reopened, rows: HeldOutRows, rewards: Rewards | None) -> None:
        settings, vision = opened.settings, opened.encoder.vision
        self._opened, self._rows, self._samples, self._rewards = opened, rows, rows.samples, rewards
        self._objective = load_objective(settings) if settings.reads_preferences else None
        batching = Batching("padding", settings.context_length, _ROWS_AT_ONCE, False, None)
        self._schedule = Schedule(rows.samples.lengths, batching)
        self._load_media = MediaLoader(vision, settings.recipe("custom_dataset")) if vision else None

    def of(self, built: BuiltModel, answers: bool = True) -> Scored:
        opened, samples, settings, world = self._opened, self._samples, self._opened.settings, self._opened.world
        generator = Generator(built.model, opened.encoder.tokenizer, opened.precision, world)
        answering = HeldOutAnswers(self._rows, self._media, generator, Sampling.of(settings, settings.seed))
        if self._rewards:
            plan = opened.origin.run.get("plan", {}) if opened.origin else {}
            steps = plan.get("steps", 1), plan.get("steps_per_epoch", 1)
            rollouts = Rollouts(generator, self._rewards, settings.max_new_tokens, *steps)
            scores = reward_scores(rollouts, samples, range(len(samples)), answering.sampling)
            return Scored(replace(scores, of_answers=self._rows.scores(scores.answers)), {})
        model, length = built.model, settings.context_length
        execution = inference_execution(settings, model.config, world.device)
        forward = choose_forward(
            model,
            model,
            opened.precision,
            samples,
            length,
            execution,
            world,
            opened.encoder.vision,
            context_group(world),
        )
        said = answering.answers() if answers else []
        scores = Scores(np.zeros(0), np.zeros(0), said, self._rows.scores(said))
        if isinstance(self._objective, Preference):
            loader = BatchLoader(samples, self._schedule, _ROWS_AT_ONCE, 0, world.data_rank, world.data_size)
            return Scored(
                scores, log_probs_of(self._objective, loader, SequenceScorer(forward, built.layout.runner, world))
            )
        losses, targets = sample_losses(forward, samples, self._media, length, world.device)
        return Scored(replace(scores, losses=losses, targets=targets), {})

    def take_as_reference(self, scored: Scored) -> None:
        assert isinstance(self._objective, Preference)
        self._objective.reference = scored.log_probs

    def finished(self, scored: Scored) -> Scores:
        if not isinstance(self._objective, Preference):
            return scored.scores
        whole = BatchLoader(self._samples, self._schedule, _ROWS_AT_ONCE, 0)
        return with_rewards(scored.scores, self._objective, whole, scored.log_probs)

    def _media(self, index: int) -> Media:
        return self._load_media(self._samples, index) if self._load_media else {}
