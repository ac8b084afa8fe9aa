"""Greedy answers, and how close they come to the references."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from transformers import PreTrainedTokenizerBase

from finetune.data.encoding.encoder import Question
from finetune.model.hub import quiet_transformers
from finetune.model.precision import Precision
from finetune.model.scorers import Model

_PROMPTS_AT_ONCE = 8
_ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")


@dataclass(frozen=True)
class Generator:
    model: Model
    tokenizer: PreTrainedTokenizerBase
    precision: Precision
    device: torch.device

    def answers(self, questions: Sequence[Question], max_new_tokens: int) -> list[str]:
        """Texts of like length are answered together, and a question with images alone."""
        texts = sorted(
            (i for i, asked in enumerate(questions) if not asked.media), key=lambda i: len(questions[i].tokens)
        )
        groups = [texts[first : first + _PROMPTS_AT_ONCE] for first in range(0, len(texts), _PROMPTS_AT_ONCE)]
        answers: dict[int, str] = {}
        for indices in groups + [[i] for i, asked in enumerate(questions) if asked.media]:
            answers.update(zip(indices, self._batch([questions[i] for i in indices], max_new_tokens), strict=True))
        return [answers[index] for index in range(len(questions))]

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _batch(self, questions: list[Question], max_new_tokens: int) -> list[str]:
        prompts = [asked.tokens for asked in questions]
        media = {key: value.to(self.device) for key, value in questions[0].media.items()}
        width, pad = max(map(len, prompts)), self.tokenizer.eos_token_id
        input_ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=self.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=self.device)
        self.model.eval()
        with torch.no_grad(), self.precision.autocast(self.device), quiet_transformers():
            generated = self.model.generate(  # type: ignore[operator]
                input_ids=input_ids,
                attention_mask=mask,
                max_new_tokens=max_new_tokens,
                pad_token_id=pad,
                use_cache=True,
                # Whatever the model's own generation config prefers.
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                **media,
            )
        return [self.text(tokens) for tokens in generated[:, width:].tolist()]


def rouge(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Mean F1 of stemmed words, from 0 to 100."""
    from rouge_score import rouge_scorer, tokenizers  # slow to import

    # Naming the default tokenizer keeps the library from logging, which would configure the root logger.
    scorer = rouge_scorer.RougeScorer(_ROUGE_KINDS, tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True))
    scores = [scorer.score(reference, answer) for answer, reference in zip(answers, references, strict=True)]
    return {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in _ROUGE_KINDS}
