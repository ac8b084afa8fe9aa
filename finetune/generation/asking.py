"""`generate` in Python."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from finetune.config.answer_settings import SamplingSettings
from finetune.config.load import validated
from finetune.config.schema import Settings
from finetune.data.prompt_format import PromptFormat
from finetune.data.reading.rows import is_message
from finetune.data.tokenizing.encoder import Encoder
from finetune.errors import InputError
from finetune.generation.generator import Generator, Request
from finetune.generation.sampling import Key, Sampling

log = logging.getLogger(__name__)

Prompt = str | Mapping[str, Any] | Sequence[Any]


class Asking:
    def __init__(self, generator: Generator, encoder: Encoder, prompt_format: PromptFormat, settings: Settings) -> None:
        self._generator, self._encoder, self._prompt_format, self._settings = (
            generator,
            encoder,
            prompt_format,
            settings,
        )
        self._was_formatted = bool(settings.formatting_func)

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **sampling: Any) -> Any:
        """The answer to a text, a row's cells or a list of messages, asked as in training. A list of those gets a list.

        It is greedy, unless `temperature`, `top_p` or `top_k` is given. There are also `repetition_penalty` and `seed`.
        """
        limit, seed = max_new_tokens or self._settings.max_new_tokens, sampling.pop("seed", self._settings.seed)
        if unknown := sampling.keys() - SamplingSettings.model_fields.keys():
            raise InputError(
                f"generate has no {min(unknown)}. It takes {', '.join(SamplingSettings.model_fields)} and seed."
            )
        how = Sampling.of(validated(SamplingSettings, sampling), seed)
        warn_if_formatted(self._was_formatted)
        self._was_formatted = False
        if hasattr(prompt, "columns") and hasattr(prompt, "to_dict"):  # a DataFrame iterates over its columns' names
            prompt = prompt.to_dict("records")
        if not isinstance(prompt, str | Mapping) and not any(map(_is_turn, prompts := list(prompt))):
            return self._generator.answers(
                [self._encoder.prompt(self._prompt_format, each) for each in prompts], limit, how
            )
        return self._generator.answer(Request(self._encoder.prompt(self._prompt_format, prompt), Key(0)), limit, how)


def warn_if_formatted(was_formatted: bool) -> None:
    if was_formatted:
        log.warning("The run's rows went through formatting_func, and prompts do not. Write them as that function did.")


def _is_turn(item: Any) -> bool:
    return is_message(item) or (isinstance(item, Mapping) and "role" in item)
