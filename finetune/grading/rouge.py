"""ROUGE, in any script."""

import functools
import unicodedata
from dataclasses import dataclass
from typing import Any

import regex

KINDS = ("rouge1", "rouge2", "rougeL")
# In scripts that write no spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_OTHER_WORD = regex.compile(
    rf"(?V1)([[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{Nd}}]--[\p{{Latin}}\p{{Common}}{_UNSPACED}]]\p{{M}}*)+)"
)


@dataclass(frozen=True)
class _Words:
    """rouge-score's own words for Latin text, so that English scores are the published ones."""

    latin: Any

    def tokenize(self, text: str) -> list[str]:
        pieces = _OTHER_WORD.split(text)
        return [
            word
            for index, piece in enumerate(pieces)
            for word in ([unicodedata.normalize("NFKC", piece).casefold()] if index % 2 else self.latin.tokenize(piece))
        ]


def rouge(answer: str, reference: str, kinds: tuple[str, ...] = KINDS) -> dict[str, float]:
    """The F1 of their stemmed words, from 0 to 1."""
    return {kind: float(score.fmeasure) for kind, score in _scorer(kinds).score(reference, answer).items()}


@functools.cache
def _scorer(kinds: tuple[str, ...]) -> Any:
    from rouge_score import rouge_scorer, tokenizers  # slow to import

    # Naming a tokenizer also keeps the library from logging, which would configure the root logger.
    return rouge_scorer.RougeScorer(kinds, tokenizer=_Words(tokenizers.DefaultTokenizer(use_stemmer=True)))
