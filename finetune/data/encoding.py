"""From examples to tokens: BOS and the prompt, which carry no loss, then the answer and EOS, which do."""

from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from finetune.data.formats import Example, PromptFormat
from finetune.data.report import SourceReport
from finetune.errors import InputError

_EXAMPLES_PER_CALL = 1024


class Encoder:
    """Training and generation both get their prompt tokens here."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt_format: PromptFormat) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError(
                f"The tokenizer {tokenizer.name_or_path} has no end token, so the model could not learn to stop. "
                "Set eos_token in its tokenizer_config.json, or give another as --tokenizer_name."
            )
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format
        # Padding never reaches the model, so any token will do and none is added.
        self.pad_token_id: int = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._start: list[int] = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self._end: list[int] = [tokenizer.eos_token_id]
        self._special_spellings = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def prompts(self, contents: Sequence[str]) -> list[list[int]]:
        texts = [self.prompt_format.instruction + content + self.prompt_format.cue for content in contents]
        return [self._start + ids for ids in self._tokenize(texts)]

    def samples(
        self, examples: Sequence[Example], limit: int | None, report: SourceReport
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Prompt and answer tokens, together at most `limit`."""
        for first in range(0, len(examples), _EXAMPLES_PER_CALL):
            chunk = examples[first : first + _EXAMPLES_PER_CALL]
            prompts = self.prompts([example.content for example in chunk])
            answers = [ids + self._end for ids in self._tokenize([example.answer for example in chunk])]
            for example, prompt, answer in zip(chunk, prompts, answers, strict=True):
                if limit is not None and len(prompt) + len(answer) > limit:
                    prompt = self._shortened_prompt(example.content, limit - len(answer))
                    if not prompt:
                        report.skip("the answer leaves no room for a prompt in --context_length", example.place)
                        continue
                    report.shortened.append(example.place)
                text = example.content + example.answer
                if any(spelling in text for spelling in self._special_spellings):
                    report.special_spellings.append(example.place)
                yield prompt, answer

    def _shortened_prompt(self, content: str, room: int) -> list[int]:
        """The prompt with as much of the content's start as fits, or nothing if none does.

        Text is cut, not tokens, so that the instruction and the cue are tokenized as they always are.
        """
        best: list[int] = []
        fits, too_long = 0, len(content)
        while too_long - fits > 1:
            # Growing from a guess keeps a huge cell from being tokenized again and again.
            middle = min((fits + too_long) // 2, 2 * fits + 8 * max(room, 1))
            [prompt] = self.prompts([content[:middle]])
            if len(prompt) <= room:
                fits, best = middle, prompt
            else:
                too_long = middle
        return best

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(
            texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
        )
        return list(encoded["input_ids"])
