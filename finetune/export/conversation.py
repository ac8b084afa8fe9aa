"""Asking a tokenizer's chat template what it makes of a conversation."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Turns = Sequence[tuple[str, str]]  # role and content


def render(tokenizer: PreTrainedTokenizerBase, turns: Turns, **variables: Any) -> str | None:
    """The prompt for the next answer. None if there is no template, or it refuses these turns."""
    if not tokenizer.chat_template:
        return None
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables))
    except TemplateError:
        return None


def starts_with_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a server should put BOS before a prompt. A token that the template spells out itself does not count."""
    turns = [("user", "Hello")]
    prompt = render(tokenizer, turns)
    if prompt is None or tokenizer.bos_token is None:
        return tokenizer.bos_token is not None
    return prompt.startswith(tokenizer.bos_token) and prompt != render(tokenizer, turns, bos_token="")
