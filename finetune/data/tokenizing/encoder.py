"""One encoder for every kind of example, and tokenizing those that need no chat template."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from transformers import PreTrainedTokenizerBase

from finetune.config.schema import SampleSettings
from finetune.data.formats.examples import Asked, Conversation, Document, Example, Judged, Pair, Tokenized, text_of
from finetune.data.formats.history import history_column
from finetune.data.formats.messages import IMAGE_COLUMNS, MessageReader, MessagesFormat, with_pictures
from finetune.data.formats.pairs import PairFormat, TokensFormat, first_of
from finetune.data.formats.preferences import PreferenceFormat
from finetune.data.formats.prompts import PromptsFormat
from finetune.data.formats.recognition import GEMINI_COLUMN, MESSAGES_COLUMNS, SYSTEM_COLUMNS, TOOLS_COLUMNS, Format
from finetune.data.prompt_format import PromptFormat, as_chat_template
from finetune.data.reading.rows import Malformed, RowProblem, Unusable, column_key
from finetune.data.tokenizing.chat import ChatEncoder, TurnRenderer
from finetune.data.tokenizing.chat_template import ChatTemplate, reads_the_date, template_text
from finetune.data.tokenizing.judged import JudgedEncoder
from finetune.data.tokenizing.template_arguments import with_defaults
from finetune.data.tokenizing.tokens import (
    NO_ROOM,
    PROMPT_SHORTENED,
    SPELLS_A_TOKEN,
    Encoded,
    Limit,
    Sample,
    Tokenizing,
    attempt,
    longest_fitting,
)
from finetune.data.tokenizing.vision import Media, Vision
from finetune.errors import InputError

_SPLIT = "split into pieces of --context_length"


class Question(NamedTuple):
    tokens: list[int]
    media: Media


class Encoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, settings: SampleSettings, date: str, vision: Vision | None = None
    ) -> None:
        self.tokenizer, self.vision = tokenizer, vision
        self._tokenizing = Tokenizing(tokenizer, settings.parse_special_tokens)
        self._limit = Limit(None if settings.row_style == "concat" else settings.longest_row, settings.long_rows)
        self._plain = PlainEncoder(self._tokenizing, self._limit, vision.token if vision else None)
        template = template_text(settings.chat_template, tokenizer)
        self.template = with_defaults(template, settings.chat_template_kwargs, self._tokenizing)
        self._date = date
        self._judged = JudgedEncoder(partial(self.encode, fits=False), self.encode, self._limit, settings.reads_pairs)

    @property
    def pad_token_id(self) -> int:
        """Padding never reaches the model, so any token will do and none is added."""
        pad: int | None = self.tokenizer.pad_token_id
        return self._tokenizing.end if pad is None else pad

    @property
    def date(self) -> str | None:
        return self._date if self.template and reads_the_date(self.template) else None

    @property
    def end_of_turn(self) -> int | None:
        """The token with which the chat template ends an answer."""
        end = self._chat.renderer.template.end_of_turn
        return cast(int, self.tokenizer.convert_tokens_to_ids(end)) if end else None

    def identity(self) -> str:
        return (
            repr((self._limit, self.template, self.date, self.vision and self.vision.identity()))
            + self._tokenizing.identity()
        )

    def encode(self, examples: Sequence[Example], fits: bool = True) -> list[Encoded | RowProblem]:
        """Unless it `fits` them to the context, rows stay whole."""
        limit = self._limit if fits else replace(self._limit, tokens=None)
        plain = replace(self._plain, limit=limit)
        encoders: dict[type, Callable[[Any], list[Encoded | RowProblem]]] = {
            Pair: plain.pairs,
            Conversation: lambda some: replace(self._chat, limit=limit).conversations(some),
            Document: plain.documents,
            Tokenized: plain.tokenized,
            Judged: self._judged.encode,
            Asked: lambda some: [attempt(self._prompt_sample, each) for each in some],
        }
        results = {
            kind: iter(encoders[kind]([example for example in examples if type(example) is kind]))
            for kind in set(map(type, examples))
        }
        return [next(results[type(example)]) for example in examples]

    def _prompt_sample(self, asked: Asked) -> Encoded:
        """An end token stands in the completion's place, so that a prompt is a sample like any other."""

        def tokens_of(prompt: Pair | Conversation) -> list[int]:
            return self._plain.prompts([prompt])[0] if isinstance(prompt, Pair) else self._chat.prompt(prompt).tokens

        def fitting(characters: int) -> list[int] | None:
            return own if len(own := tokens_of(asked.prompt.capped(characters))) <= room else None

        tokens = tokens_of(asked.prompt)
        if is_long := not self._limit.admits([Sample(tokens, [])]):
            room = self._limit.room_to_shorten()
            tokens = longest_fitting(fitting, asked.prompt.size, room)
        if not tokens:
            raise Unusable("the prompt has no tokens")
        sample = Sample([*tokens, self._tokenizing.end], [len(tokens), len(tokens) + 1], columns=asked.columns)
        return Encoded([sample], asked.prompt.notes, PROMPT_SHORTENED if is_long else None)

    def prompt_format(self, found: Format | PreferenceFormat | PromptsFormat) -> PromptFormat:
        if isinstance(found, PreferenceFormat | PromptsFormat):
            return self.prompt_format(found.supervised).model_copy(update={"name": found.name})
        prompts, stops = found.prompts if isinstance(found, PairFormat) else (), (self._tokenizing.end,)
        # A vision model's tokens come from its processor, and so from its template.
        is_chat = isinstance(found, TokensFormat) and self.vision is not None and self.template is not None
        if is_chat or isinstance(found, MessagesFormat) or (isinstance(found, PairFormat) and found.is_chat):
            stops = stops if self.end_of_turn is None else (self.end_of_turn,)
            chat: dict[str, Any] = {"is_chat": True, "chat_template": self.template, "date": self.date}
            return PromptFormat(name=found.name, prompts=prompts, stop_tokens=stops, **chat)
        template = as_chat_template(prompts, bool(self._tokenizing.start)) if prompts else None
        return PromptFormat(name=found.name, prompts=prompts, chat_template=template, stop_tokens=stops)

    def prompt(
        self, prompt_format: PromptFormat, given: str | Mapping[str, Any] | Sequence[Any], folder: Path = Path()
    ) -> Question:
        """How training would ask: for a text, a row's cells, or a conversation's messages."""
        try:
            asked = _asked(prompt_format, given)
            if isinstance(asked, Pair) and self.vision and any(map(_cells(given).get, IMAGE_COLUMNS)):
                asked = asked.as_conversation()  # the only way to show an image
            if not isinstance(asked, Conversation):
                return Question(self._plain.prompts([asked])[0], {})
            if self.vision is None:
                return Question(self._chat.prompt(asked).tokens, {})
            tokens, _, entries, *_ = self._chat.prompt(with_pictures(asked, _cells(given), folder))
            return Question(tokens, self.vision.media(tokens, entries))
        except RowProblem as problem:
            raise InputError(f"Cannot answer this prompt: {problem.cause}. {problem.remedy}".strip()) from None

    def user_turn(self, prompt_format: PromptFormat, cells: Mapping[str, Any]) -> str:
        """What a row's cells make the user say."""
        asked = _asked(prompt_format, cells)
        return asked.turns[-1].content if isinstance(asked, Conversation) else asked.question

    @cached_property
    def _chat(self) -> ChatEncoder:
        if self.template is None:
            raise InputError(
                f"The tokenizer of {self.tokenizer.name_or_path} has no chat template, as is usual for a base model. "
                "Give --chat_template plain, which needs no new tokens, or use the model's instruct version."
            )
        template = ChatTemplate(self.template, self._date, self._tokenizing)
        return ChatEncoder(TurnRenderer(template, self._tokenizing), self._limit, self.vision)


def _cells(given: Any) -> dict[str, Any]:
    return {column_key(name): cell for name, cell in given.items()} if isinstance(given, Mapping) else {}


def _asked(saved: PromptFormat, given: str | Mapping[str, Any] | Sequence[Any]) -> Pair | Conversation:
    cells = _cells(given)
    system, reader = first_of(SYSTEM_COLUMNS, cells), MessageReader(reads_marks=False)
    is_gemini = saved.is_chat and not (saved.prompts or "prompt" in cells)
    column = first_of((*MESSAGES_COLUMNS, GEMINI_COLUMN) if is_gemini else MESSAGES_COLUMNS, cells)
    history = history_column(cells.keys() - {name for prompt in saved.prompts for name in prompt[1::2]}, [cells])
    if column in cells or not isinstance(given, str | Mapping):
        if not saved.is_chat:
            raise InputError("This model was not trained on conversations. Give the prompt as text.")
        messages = MessagesFormat(column, system, first_of(TOOLS_COLUMNS, cells), history=history, reader=reader)
        asked = messages.asking(cells or {column: given})
        while len(asked.turns) > 1 and asked.turns[-1].role == "assistant":  # a row may hold its answer
            asked.turns.pop()
        return asked
    pair = _pair(saved, given, cells, system)
    if not saved.is_chat:
        return pair
    last = pair.as_conversation()
    return Conversation(reader.with_history(last.turns, cells, history)) if history else last


def _pair(saved: PromptFormat, given: str | Mapping[str, Any], cells: Mapping[str, Any], system: str) -> Pair:
    if not saved.prompts:
        if not (isinstance(given, str) or "prompt" in cells):
            raise InputError("This model was not trained on columns. Give the prompt as text, or under the key prompt.")
        text = given if isinstance(given, str) else text_of(cells["prompt"], "prompt")
        if cells and not (text.strip() or any(map(cells.get, IMAGE_COLUMNS))):
            raise Unusable("no prompt")
        return Pair(("", "text", ""), {"text": text}, "", text_of(cells.get(system), system))
    columns = set(saved.prompts[-1][1::2])
    if isinstance(given, str) and len(columns) > 1:
        raise InputError(f"The prompt has the columns {', '.join(sorted(columns))}. Give a dict of them.")
    asking = PairFormat(saved.name, saved.prompts, "", system, saved.is_chat)
    return asking.asking({columns.pop(): given} if isinstance(given, str) else cells)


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
