"""Calling the tokenizer, in batches, so that users' text stays text; and what a row becomes."""

import bisect
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from finetune.data.reading.rows import RowProblem, Unusable
from finetune.errors import InputError

# Unicode reserves these characters for a program's own use, so no text has such a run of them.
_ESCAPE = "\ufdd0\ufdef\ufdd2\ufdee"
_BOUNDARY = "\ufdd1\ufdef\ufdd3\ufdee"

_LONGEST_AT_ONCE, _WINDOW, _OVERLAP = 2**21, 2**17, 2**12  # characters

T = TypeVar("T")
R = TypeVar("R")

SPELLS_A_TOKEN = "with a special token spelled out, which is read as plain text (see --parse_special_tokens)"
PROMPT_SHORTENED = "with the prompt shortened to fit --context_length"
NO_ROOM = "the answer leaves no room for a prompt in --context_length"


class Sample(NamedTuple):
    tokens: list[int]
    targets: list[int]  # the start and the stop of each stretch that carries loss; never position 0
    media: tuple[bytes, ...] = ()  # as images.py stores them
    is_rejected: bool = False
    rival: "Sample | None" = None  # of a pair's chosen answer: the rejected one
    columns: str = ""  # of a prompt's row, as JSON

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.targets[0]]

    def after(self, prompt: list[int]) -> "Sample":
        """With this prompt in the place of its own."""
        start = self.targets[0]
        return Sample(prompt + self.tokens[start:], [edge - start + len(prompt) for edge in self.targets])


class Encoded(NamedTuple):
    samples: list[Sample]
    notes: tuple[str, ...] = ()
    shortened: str | None = None
    is_document: bool = False  # its samples share no tokens, and may be held out one by one


class TooLong(RowProblem):
    """Stops the run, also with --skip_bad_rows."""


@dataclass(frozen=True)
class Limit:
    tokens: int | None
    long_rows: str

    def admits(self, samples: Iterable[Sample]) -> bool:
        return self.tokens is None or all(len(sample.tokens) <= self.tokens for sample in samples)

    def room_to_shorten(self) -> int:
        """Called for a row that is too long."""
        if self.long_rows == "skip":
            raise Unusable("longer than --context_length")
        if self.long_rows == "refuse":
            raise TooLong(
                f"the row has more than {self.tokens:,} tokens", "Raise --context_length, or give --long_rows shorten."
            )
        assert self.tokens is not None
        return self.tokens


def attempt(action: Callable[[T], R], argument: T) -> R | RowProblem:
    try:
        return action(argument)
    except RowProblem as problem:
        return problem.with_traceback(None)


def longest_fitting(build: Callable[[int], T | None], too_long: int, room: int) -> T:
    """`build(characters)` for the most characters at which it gives a result.

    Text is cut, not tokens, so that what stands around it is tokenized as it always is.
    """
    best, fits = None, 0
    while too_long - fits > 1:
        # Growing from a guess keeps a huge cell from being tokenized again and again.
        middle = min((fits + too_long) // 2, 2 * fits + 8 * max(room, 1))
        if (built := build(middle)) is None:
            too_long = middle
        else:
            fits, best = middle, built
    if best is None:
        raise Unusable(NO_ROOM)
    return best


class Tokenizing:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, parses_special_tokens: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError(
                f"The tokenizer {tokenizer.name_or_path} has no end token, so the model could not learn to stop. "
                "Set eos_token in its tokenizer_config.json, or give another as --tokenizer_name."
            )
        self.tokenizer = tokenizer
        self.start: list[int] = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self.end: int = tokenizer.eos_token_id
        self._start_spelling = str(tokenizer.bos_token) if self.start else ""
        self._parses = parses_special_tokens
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token.content: number for number, token in added if token.special and len(token.content) > 1}
        self._initials = {spelling[0] for spelling in self.special}
        self.spellings = re.compile("|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) or "(?!)")

    def identity(self) -> str:
        """Changes with anything that changes the tokens."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else json.dumps([tokenizer.get_vocab(), str(tokenizer.init_kwargs)])
        return f"{type(tokenizer).__name__} {tokenizer.special_tokens_map} {rules}"

    def spells_special(self, text: str) -> bool:
        """Whether the text holds a spelling that will be read as plain text."""
        return not self._parses and any(map(text.__contains__, self._initials)) and bool(self.spellings.search(text))

    def without_start(self, text: str) -> str:
        """A text that spells out the BOS still gets exactly one."""
        return text.removeprefix(self._start_spelling)

    def without_space_after_end(self, text: str) -> str:
        """Rendered text tends to have a line break after its EOS, which would earn it a second."""
        return text.rstrip() if self._parses and text.rstrip().endswith(str(self.tokenizer.eos_token)) else text

    def ended(self, tokens: list[int]) -> list[int]:
        return tokens if self._parses and tokens[-1:] == [self.end] else [*tokens, self.end]

    def plain(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            options = {"add_special_tokens": False, "split_special_tokens": not self._parses, "verbose": False}
            return list(self.tokenizer(list(texts), **options)["input_ids"])
        return _ids(self._for_plain, texts)

    def escaped(self, value: Any) -> Any:
        """Data whose spellings `rendered` will read as text, while it reads a template's own as tokens."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        while isinstance(value, str) and self.spells_special(value):
            value = self.spellings.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], value)
        return value

    def has_escapes(self, pieces: Sequence[str]) -> bool:
        return any(_ESCAPE in piece for piece in pieces)

    def rendered(self, texts: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """The tokens of each piece of each text.

        No token spans two pieces: a prompt has to end in training as it does in generation, whatever follows it.
        """
        if not self._takes_boundaries:
            return [self._by_prefixes(pieces) for pieces in texts]
        joined = [_BOUNDARY.join(pieces) for pieces in texts]
        return [_split(tokens, self._boundary) for tokens in self._rendered_ids(joined)]

    def _rendered_ids(self, texts: list[str]) -> list[list[int]]:
        ids = _ids(self._for_rendered, texts)
        escaped = [index for index, text in enumerate(texts) if _ESCAPE in text]
        if escaped:
            for index, tokens in zip(escaped, _ids(self._for_escaped, [texts[i] for i in escaped]), strict=True):
                ids[index] = tokens
        return ids

    def _by_prefixes(self, pieces: Sequence[str]) -> list[list[int]]:
        """A token that spans two pieces goes to the second."""
        *prefixes, whole = self._rendered_ids(["".join(pieces[: count + 1]) for count in range(len(pieces))])
        ends = [len(os.path.commonprefix([prefix, whole])) for prefix in prefixes]  # noqa: RUF071
        return [whole[start:stop] for start, stop in zip([0, *ends], [*ends, len(whole)], strict=True)]

    @cached_property
    def _boundary(self) -> int:
        return cast(int, self._for_rendered.token_to_id(_BOUNDARY))

    @cached_property
    def _takes_boundaries(self) -> bool:
        """Some tokenizers put a space after every added token, and so would after a boundary."""
        [apart, together] = self._rendered_ids([f"1{_BOUNDARY}a", "1a"])
        apart.remove(self._boundary)
        return bool(self._for_rendered.decode(apart) == self._for_rendered.decode(together))

    @cached_property
    def _for_plain(self) -> Tokenizer:
        backend = self._copy(self._rules())
        backend.encode_special_tokens = not self._parses
        return backend

    @cached_property
    def _for_rendered(self) -> Tokenizer:
        return self._copy(self._rules(), _BOUNDARY)

    @cached_property
    def _for_escaped(self) -> Tokenizer:
        """Special tokens are looked for first. The escapes hide users' spellings from that, and are removed next."""
        rules = json.loads(self._rules())
        for token in rules["added_tokens"]:
            token["normalized"] = token["normalized"] and not token["special"]
        removal = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        rules["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [rules["normalizer"]])]}
        return self._copy(json.dumps(rules), _BOUNDARY)

    def _rules(self) -> str:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError("Chat data needs a tokenizer with a tokenizer.json. Give one as --tokenizer_name.")
        return str(self.tokenizer.backend_tokenizer.to_str())

    @staticmethod
    def _copy(rules: str, *added: str) -> Tokenizer:
        backend = Tokenizer.from_str(rules)
        backend.no_truncation()
        backend.no_padding()
        backend.add_tokens([AddedToken(token, normalized=False) for token in added])
        return backend


def _ids(backend: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    short = [text for text in texts if len(text) <= _LONGEST_AT_ONCE]
    encodings = iter(backend.encode_batch_fast(short, add_special_tokens=False))
    return [next(encodings).ids if len(text) <= _LONGEST_AT_ONCE else _ids_by_windows(backend, text) for text in texts]


def _ids_by_windows(backend: Tokenizer, text: str) -> list[int]:
    """The tokenizer needs about 100 bytes for a character. Windows overlap, and are joined where their tokens agree."""

    def window(start: int) -> list[tuple[int, int]]:
        encoding = backend.encode(text[start : start + _WINDOW], add_special_tokens=False)
        return [(start + place, token) for (place, _), token in zip(encoding.offsets, encoding.ids, strict=True)]

    def from_place(tokens: list[tuple[int, int]], place: int) -> int:
        return bisect.bisect_left(tokens, place, key=operator.itemgetter(0))

    ids: list[int] = []
    shared: dict[int, int] = {}  # one object for each number
    start, tokens = 0, window(0)
    while start + _WINDOW < len(text):
        overlap = tokens[from_place(tokens, start + _WINDOW - _OVERLAP) :]
        start = overlap[0][0] if overlap else len(text)
        following = window(start)
        end, resumption = (from_place(each, start + _OVERLAP // 4) for each in (tokens, following))
        if not (agreed := tokens[end : end + 8]) or agreed != following[resumption : resumption + 8]:
            return list(backend.encode(text, add_special_tokens=False).ids)
        ids += (shared.setdefault(token, token) for _, token in tokens[:end])
        tokens = following[resumption:]
    ids += (token for _, token in tokens)
    return ids


def _split(tokens: list[int], boundary: int) -> list[list[int]]:
    pieces, start = [], 0
    for _ in range(tokens.count(boundary)):
        stop = tokens.index(boundary, start)
        pieces.append(tokens[start:stop])
        start = stop + 1
    return [*pieces, tokens[start:]]
