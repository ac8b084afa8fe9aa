"""Answering held-out rows, and scoring the answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import SampleSettings
from finetune.data.samples import Samples
from finetune.data.tokenizing.encoder import Question
from finetune.data.tokenizing.vision import Media, at_positions
from finetune.errors import InputError, TrainingError
from finetune.generation.generator import GREEDY, Generator, answer_text, prompt_text
from finetune.generation.rollouts import reference_of
from finetune.generation.sampling import Sampling
from finetune.grading.functions import Answered
from finetune.grading.labels import labels_among
from finetune.grading.metrics import AnswerScores, Metrics

_REFERENCES_SEEN, _ROWS_TRIED = 2000, 3
_BEYOND_A_LABEL = 8  # tokens


@dataclass(frozen=True)
class HeldOutRows:
    """The samples as text, and the scores of answers to them. It needs no model."""

    samples: Samples
    tokenizer: PreTrainedTokenizerBase
    settings: SampleSettings
    metrics: Metrics
    labels: Sequence[str]  # empty unless the answers come from a small set

    @property
    def asked(self) -> range:
        return range(self.settings.answered_samples(len(self.samples), bool(self.labels)))

    @property
    def max_new_tokens(self) -> int:
        """An untrained model goes on for long, and is wrong once it has passed the longest label."""
        if self.labels and not self.settings.model_fields_set & {"max_new_tokens", "generation_samples"}:
            return max(len(self.tokenizer.encode(label)) for label in self.labels) + _BEYOND_A_LABEL
        return self.settings.max_new_tokens

    def row(self, index: int) -> dict[str, str]:
        """The sample's prompt, and its `reference` or `rejected` answer, or both."""
        prompt, answers = self.parts(index)
        texts = {name: answer_text(self.tokenizer, tokens) for name, tokens in answers.items()}
        if self.settings.reads_prompts:
            texts = {"reference": own} if (own := reference_of(self.samples.row_columns(index))) else {}
        return {"prompt": prompt_text(self.tokenizer, prompt), **texts}

    def scores(self, answers: Sequence[str]) -> AnswerScores:
        """Of answers to the first samples."""
        answered = []
        for index, answer in enumerate(answers):
            row, tokens = self.row(index), self.tokenizer.encode(answer, add_special_tokens=False)
            columns = {"prompt": row["prompt"], "answer": row.get("reference", "")}
            answered.append(Answered(self.samples.where(index), columns, answer, tokens))
        usual = () if self.settings.objective in ("kto", "grpo") else ("rouge", "exact_match")
        scores = self.metrics(answered, self.labels, usual)
        # A model can learn to be long in place of being good.
        if answers and self.settings.objective not in ("sft", "grpo"):
            scores.each["answer_length"] = [float(len(each.tokens)) for each in answered]
        return scores

    def try_metrics(self) -> None:
        """On the first references, so that a faulty function does not wait for the end of the run."""
        if self.metrics.functions or self.metrics.best_key:
            try:
                found = self.scores([self.row(index).get("reference", "") for index in self.asked[:_ROWS_TRIED]])
            except TrainingError as error:
                raise InputError(f"{error} This was a trial, before the model is loaded.") from error.__cause__
            if self.metrics.best_key and self.metrics.best_key not in found.summary():
                raise InputError(
                    f"--best_metric {self.metrics.best_key} does not apply to the evaluation rows. Choose another."
                )

    def parts(self, index: int) -> tuple[list[int], dict[str, list[int]]]:
        if self.settings.reads_preferences:
            return self.samples.judged_answers(index)
        prompt, answer = self.samples.prompt_and_answer(index)
        return prompt, {"reference": answer}


@dataclass(frozen=True)
class HeldOutAnswers:
    rows: HeldOutRows
    media: Callable[[int], Media]
    generator: Generator
    sampling: Sampling = GREEDY

    def answers(self) -> list[str]:
        prompts = {index: self.rows.parts(index)[0] for index in self.rows.asked}
        questions = [Question(own, at_positions(self.media(index), slice(len(own)))) for index, own in prompts.items()]
        return self.generator.answers(questions, self.rows.max_new_tokens, self.sampling)


def some_references(samples: Samples) -> list[list[int]]:
    """The tokens of evenly spaced samples' last answers."""
    spaced = np.linspace(0, len(samples) - 1, min(len(samples), _REFERENCES_SEEN)).round().astype(int)
    return [samples.prompt_and_answer(index)[1] for index in spaced.tolist()]


def labels_of(samples: Samples, tokenizer: PreTrainedTokenizerBase, settings: SampleSettings) -> list[str]:
    if settings.reads_preferences or settings.reads_prompts:
        return []
    # A label that is short as text is short in tokens too, so long answers need not be decoded whole.
    return labels_among([answer_text(tokenizer, tokens[:128]) for tokens in some_references(samples)])
