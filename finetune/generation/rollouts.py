"""Completions of a dataset's prompts, with their rewards."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase, TrainerState

from finetune.data.samples import Samples
from finetune.data.tokenizing.encoder import Question
from finetune.errors import InputError, TrainingError
from finetune.generation.generator import Generator, Request, prompt_text
from finetune.generation.sampling import Key, Sampling
from finetune.grading.checks import misreading
from finetune.grading.functions import Answered
from finetune.grading.rewards import Reward, Rewards, cell_text

log = logging.getLogger(__name__)

_ROWS_TRIED = 3
_ROWS_SEARCHED = 10_000
_NO_ANSWER = "I do not know."


class Rollout(NamedTuple):
    sample: int
    prompt: list[int]
    tokens: list[int]
    is_truncated: bool
    text: str
    reward: Reward

    @property
    def figures(self) -> dict[str, float]:
        total = {} if self.reward.total is None else {"reward": self.reward.total}
        lengths = {"completion_length": float(len(self.tokens)), "truncated_share": float(self.is_truncated)}
        return total | lengths | self.reward.figures


def mean_figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Each over the rollouts that have it."""
    of_each = [rollout.figures for rollout in rollouts]
    names = dict.fromkeys(name for figures in of_each for name in figures)
    return {name: fmean(figures[name] for figures in of_each if name in figures) for name in names}


@dataclass(frozen=True)
class Rollouts:
    generator: Generator
    rewards: Rewards
    max_new_tokens: int
    total_steps: int
    steps_per_epoch: int

    def of(
        self,
        samples: Samples,
        keys: Sequence[Key],
        sampling: Sampling,
        steps_done: int,
        after_batch: Callable[[int], None] = lambda _: None,
    ) -> list[Rollout]:
        """One for each key, on every rank. Each rank rewards some of the rows, with all of their completions."""
        world, rows = self.generator.world, list(dict.fromkeys(key.row for key in keys))
        prompts = {row: samples.prompt_and_answer(row)[0] for row in rows}
        requests = [Request(Question(prompts[key.row], {}), key) for key in keys]
        completions = self.generator.complete(requests, self.max_new_tokens, sampling, after_batch)
        texts = self.generator.tokenizer.batch_decode([each.tokens for each in completions], skip_special_tokens=True)
        own = {row: (samples.where(row), samples.row_columns(row)) for row in rows[world.rank :: world.size]}
        answered = {
            at: Answered(*own[key.row], texts[at], completions[at].tokens)
            for at, key in enumerate(keys)
            if key.row in own
        }
        epoch, epochs = steps_done / self.steps_per_epoch, math.ceil(self.total_steps / self.steps_per_epoch)
        state = TrainerState(epoch, steps_done, self.total_steps, num_train_epochs=epochs)

        def rewarded() -> dict[int, Reward]:
            found = self.rewards(list(answered.values()), samples.column_names, state)
            return {at: each._replace(extras=_as_data(each.extras)) for at, each in zip(answered, found, strict=True)}

        rewards = {at: reward for of_rank in world.on_each(rewarded) for at, reward in of_rank.items()}
        return [
            Rollout(key.row, prompts[key.row], *completions[at], texts[at], rewards[at]) for at, key in enumerate(keys)
        ]

    def shown(self, rollout: Rollout, samples: Samples) -> dict[str, Any]:
        """As a line of completions.jsonl."""
        texts = {"prompt": prompt_text(self.generator.tokenizer, rollout.prompt), "completion": rollout.text}
        line = {"place": samples.where(rollout.sample), **texts, "reward": rollout.reward.total}
        extras = {f"extra/{name}": value for name, value in rollout.reward.extras.items()}
        return line | {"truncated": rollout.is_truncated} | rollout.reward.figures | extras


def _as_data(extras: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(extras, default=str, skipkeys=True), parse_constant=str)) if extras else {}


def try_rewards(
    rewards: Rewards, samples: Samples, tokenizer: PreTrainedTokenizerBase, total_steps: int
) -> list[dict[str, Any]]:
    """What the first rows' own answers earn, and a text that is no answer. It needs no model."""
    if any(function.name == "number" for function in rewards.functions):
        _warn_of_misread_numbers(samples)
    answered, kinds = [], []
    for row in range(min(len(samples), _ROWS_TRIED)):
        columns = samples.row_columns(row)
        for text, is_answer in ((reference_of(columns), True), (_NO_ANSWER, False)):
            if text:
                tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
                answered.append(Answered(samples.where(row), columns, text, tokens))
                kinds.append(is_answer)
    try:
        found = rewards(answered, samples.column_names, TrainerState(max_steps=total_steps))
    except TrainingError as error:
        raise InputError(f"{error} This was a trial, before the model is loaded.") from error.__cause__
    return [
        {
            "place": each.place,
            "completion": each.text,
            "is_answer": is_answer,
            "rewards": {own.name: reward.figures.get(f"rewards/{own.name}") for own in rewards.functions},
        }
        for each, is_answer, reward in zip(answered, kinds, found, strict=True)
    ]


def _warn_of_misread_numbers(samples: Samples) -> None:
    """The trial cannot show these: an answer equals itself, however it is read."""
    for row in range(min(len(samples), _ROWS_SEARCHED)):
        if fault := misreading(reference_of(samples.row_columns(row))):
            log.warning(f"{samples.where(row)}: the reward {fault}")
            return


def reference_of(columns: dict[str, Any]) -> str:
    """The row's answer, or the first of several. Empty if it has none."""
    answer = columns.get("answer")
    return cell_text(answer[0] if isinstance(answer, list) and answer else answer)
