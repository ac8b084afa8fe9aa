"""Encoding without a chat template: prompts with their answers, raw text, and rows that are tokens already."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.data.encoding.encoded import (
    NO_ROOM,
    PROMPT_SHORTENED,
    SPELLS_A_TOKEN,
    Encoded,
    Limit,
    Sample,
    attempt,
    longest_fitting,
)
from finetune.data.encoding.tokenizing import Tokenizing
from finetune.data.formats.examples import Document, Pair, Tokenized
from finetune.data.reading.rows import Malformed, RowProblem, Unusable

_SPLIT = "split into pieces of --context_length"


@dataclass(frozen=True)
class PlainEncoder:
    tokenizing: Tokenizing
    limit: Limit
    image_token: int | None

    def prompts(self, pairs: Sequence[Pair]) -> list[list[int]]:
        """Training and generation both get their prompt tokens here."""
        return [self.tokenizing.start + tokens for tokens in self.tokenizing.plain(list(map(self._prompt_text, pairs)))]

    def pairs(self, pairs: Sequence[Pair]) -> list[Encoded | RowProblem]:
        """BOS and the prompt, which carry no loss, then the answer and EOS, which do. The two are tokenized apart."""
        texts = [self.tokenizing.without_space_after_end(pair.answer) for pair in pairs]
        answers = map(self.tokenizing.ended, self.tokenizing.plain(texts))
        return [attempt(self._pair, parts) for parts in zip(pairs, self.prompts(pairs), answers, strict=True)]

    def documents(self, documents: Sequence[Document]) -> list[Encoded | RowProblem]:
        tokenizing = self.tokenizing
        texts = [tokenizing.without_start(tokenizing.without_space_after_end(document.text)) for document in documents]
        return [
            self._in_pieces(tokenizing.start + tokenizing.ended(tokens), (SPELLS_A_TOKEN,) * spelled)
            if tokens
            else Unusable("no text")
            for tokens, spelled in zip(tokenizing.plain(texts), map(tokenizing.spells_special, texts), strict=True)
        ]

    def tokenized(self, rows: Sequence[Tokenized]) -> list[Encoded | RowProblem]:
        vocabulary = len(self.tokenizing.tokenizer)
        return [attempt(lambda row: self._tokenized(row, vocabulary), row) for row in rows]

    def _prompt_text(self, pair: Pair) -> str:
        return self.tokenizing.without_start(f"{pair.system}\n\n{pair.question}" if pair.system else pair.question)

    def _pair(self, parts: tuple[Pair, list[int], list[int]]) -> Encoded:
        pair, prompt, answer = parts
        is_long = self.limit.tokens is not None and len(prompt) + len(answer) > self.limit.tokens
        if is_long:
            room = self.limit.room_to_shorten() - len(answer)

            def fitting(characters: int) -> list[int] | None:
                [tokens] = self.prompts([pair.capped(characters)])
                return tokens if len(tokens) <= room else None

            prompt = longest_fitting(fitting, pair.size - len(pair.answer), room)
        if not prompt:
            raise Unusable("the prompt has no tokens")
        spelled = any(map(self.tokenizing.spells_special, (self._prompt_text(pair), pair.answer)))
        sample = Sample(prompt + answer, [len(prompt), len(prompt) + len(answer)])
        return Encoded([sample], pair.notes + (SPELLS_A_TOKEN,) * spelled, PROMPT_SHORTENED if is_long else None)

    def _in_pieces(self, tokens: list[int], notes: tuple[str, ...]) -> Encoded:
        """Each piece starts with the last token of the one before, so that every token is predicted once."""
        width = self.limit.tokens or len(tokens)
        pieces = [tokens[start : start + width] for start in range(0, len(tokens) - 1, width - 1)]
        samples = [Sample(piece, [1, len(piece)]) for piece in pieces]
        return Encoded(samples, notes + (_SPLIT,) * (len(pieces) > 1), is_document=True)

    def _tokenized(self, row: Tokenized, vocabulary: int) -> Encoded:
        tokens, trained = row.tokens, [False, *row.trained[1:]]
        if self.image_token in tokens:
            if not row.media:
                raise Malformed("the row has image tokens and no image", "Return the pixels from get_data_collator.")
            trained = [wanted and token != self.image_token for wanted, token in zip(trained, tokens, strict=True)]
        if not any(trained):
            raise Unusable("no token with a label")
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise Malformed(
                f"a token is outside the tokenizer's {vocabulary:,}", "Tokenize the data with this model's tokenizer."
            )
        if all(trained[1:]) and not row.media:
            return self._in_pieces(tokens, ())
        is_long = not self.limit.admits([Sample(tokens, [])])
        if is_long:
            excess, prompt = len(tokens) - self.limit.room_to_shorten(), trained.index(True)
            if row.media:
                raise Unusable("longer than --context_length, and its images' tokens cannot be cut")
            if prompt - excess < 2:
                raise Unusable(NO_ROOM)
            head = (prompt - excess) // 2
            tokens, trained = tokens[:head] + tokens[head + excess :], trained[:head] + trained[head + excess :]
        edges = [index for index, (a, b) in enumerate(itertools.pairwise([*trained, False]), 1) if a != b]
        return Encoded([Sample(tokens, edges, row.media)], (), PROMPT_SHORTENED if is_long else None)
