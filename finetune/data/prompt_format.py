"""How a model was prompted in training. It is saved with the model, so that generation and servers do the same."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from finetune.errors import InputError, first_line

FORMAT_VERSION = 1
FILE_NAME = "prompt_format.json"

# Fixed text and column names in turn, starting and ending with text. Joined, never formatted, so braces stay text.
Prompt = tuple[str, ...]


class PromptFormat(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    name: str
    prompts: tuple[Prompt, ...] = ()  # a row gets the first whose columns it fills; none for chat and raw text
    is_chat: bool = False
    # Renders a user's message as training did. None where training had no prompt, and the model's own stays.
    chat_template: str | None = None
    date: str | None = None  # what the template took for today
    stop_tokens: tuple[int, ...]

    @classmethod
    def of(cls, stored: Mapping[str, Any], origin: Path) -> Self:
        """From prompt_format.json, or from `data.prompt_format` in run.json or a checkpoint's copy of it."""
        try:
            prompt_format = cls.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"The prompt format in {origin} is damaged ({first_line(error)}).") from error
        if prompt_format.format_version > FORMAT_VERSION:
            raise InputError(f"The prompt format in {origin} is from a newer finetune. Upgrade to read it.")
        return prompt_format

    def apply(self, tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig) -> None:
        """Make the two prompt and stop as in training, now and once they are saved."""
        if self.chat_template is not None:
            tokenizer.chat_template = self.chat_template
        stops = token_ids(generation.eos_token_id)
        if not set(self.stop_tokens) <= set(stops):
            generation.eos_token_id = list(dict.fromkeys([*stops, *self.stop_tokens]))

    def save(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def token_ids(value: int | list[int] | None) -> list[int]:
    """A config's `eos_token_id` or `bos_token_id` may be one token, several or none."""
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def as_chat_template(prompts: tuple[Prompt, ...], has_bos: bool) -> str:
    """A chat template that puts a user's message into the prompt with one column, or takes it as the whole prompt."""
    before, _, after = next((prompt for prompt in prompts if len(prompt) == 3), ("", "", ""))
    before, after = (json.dumps(text, ensure_ascii=False) for text in (before, after))
    return (
        ("{{- bos_token -}}\n" if has_bos else "") + "{%- for message in messages -%}\n"
        "{%- if message['role'] == 'system' -%}{{- message['content'] + '\\n\\n' -}}\n"
        "{%- elif message['role'] == 'assistant' -%}{{- message['content'] + eos_token -}}\n"
        "{%- else -%}{{- " + before + " + message['content'] + " + after + " -}}\n"
        "{%- endif -%}\n"
        "{%- endfor -%}"
    )


def serving_template(saved: PromptFormat, has_bos: bool) -> str:
    """A chat template that asks as `generate` does: it also puts a user's turn into the run's own prompt."""
    if saved.chat_template is None:
        return as_chat_template((), has_bos)
    before, _, after = (
        saved.prompts[-1] if saved.is_chat and saved.prompts and len(saved.prompts[-1]) == 3 else ("",) * 3
    )
    if not (before or after):
        return saved.chat_template
    before, after = (json.dumps(text, ensure_ascii=False) for text in (before, after))
    return (
        "{%- set asked = namespace(messages=[]) -%}{%- for each in messages -%}\n"
        "{%- if each['role'] == 'user' and each['content'] is string -%}\n"
        "{%- set each = dict(each, content=" + before + " + each['content'] + " + after + ") -%}\n"
        "{%- endif -%}{%- set asked.messages = asked.messages + [each] -%}\n"
        "{%- endfor -%}{%- set messages = asked.messages %}\n" + saved.chat_template
    )


def template_date(given: str | None, run_began: str | None) -> str:
    """What a chat template takes for today."""
    return given or run_began or datetime.date.today().isoformat()
