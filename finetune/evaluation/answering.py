"""Answering held-out rows, and scoring the answers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from finetune.config.schema import SampleSettings
from finetune.data.samples import Samples
from finetune.data.tokenizing.encoder import Question
from finetune.data.tokenizing.vision import Media, at_positions
from finetune.evaluation.metrics import Floats, answer_scores
from finetune.generation.generator import GREEDY, Generator, prompt_text
from finetune.generation.rollouts import reference_of
from finetune.generation.sampling import Sampling


@dataclass(frozen=True)
class HeldOutAnswers:
    """For the first --generation_samples."""

    samples: Samples
    media: Callable[[int], Media]
    generator: Generator
    settings: SampleSettings
    sampling: Sampling = GREEDY

    @property
    def asked(self) -> range:
        return range(min(self.settings.answered_samples, len(self.samples)))

    def answers(self) -> list[str]:
        prompts = {index: self._parts(index)[0] for index in self.asked}
        questions = [Question(own, at_positions(self.media(index), slice(len(own)))) for index, own in prompts.items()]
        return self.generator.answers(questions, self.settings.max_new_tokens, self.sampling)

    def row(self, index: int) -> dict[str, str]:
        """The sample's prompt, and its `reference` or `rejected` answer, or both."""
        prompt, answers = self._parts(index)
        texts = {name: self.generator.text(tokens) for name, tokens in answers.items()}
        if self.settings.reads_prompts:
            texts = {"reference": own} if (own := reference_of(self.samples.row_columns(index))) else {}
        return {"prompt": prompt_text(self.generator.tokenizer, prompt), **texts}

    def scores(self, answers: list[str]) -> dict[str, Floats]:
        if self.settings.reads_prompts:  # the rewards say more, and of all rows
            return {}
        references = [self.row(index).get("reference") for index in self.asked]
        scores = answer_scores(answers, list(map(str, references))) if self.settings.objective != "kto" else {}
        if answers and self.settings.objective != "sft":  # a model can learn to be long in place of being good
            encode = self.generator.tokenizer.encode
            scores["answer_length"] = np.array([float(len(encode(each, add_special_tokens=False))) for each in answers])
        return scores

    def _parts(self, index: int) -> tuple[list[int], dict[str, list[int]]]:
        if self.settings.reads_preferences:
            return self.samples.judged_answers(index)
        prompt, answer = self.samples.prompt_and_answer(index)
        return prompt, {"reference": answer}
