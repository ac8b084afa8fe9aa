"""A tokenizer as llama.cpp rebuilds it. It knows a fixed set of ways to split text, so any other is refused."""

import json
import logging
import re
from typing import Any

import gguf
from transformers import GenerationConfig, PreTrainedTokenizerBase

from finetune.data.prompt_format import token_ids
from finetune.errors import InputError
from finetune.export.conversation import starts_with_bos

log = logging.getLogger(__name__)

_LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# llama.cpp's name for each, the steps before BPE, and whether a whole word in the vocabulary skips the merges.
_BYTE_LEVEL: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "llama-bpe": (
        [
            {"type": "Split", "pattern": {"Regex": _LLAMA_3_SPLIT}, "behavior": "Isolated", "invert": False},
            _BYTES | {"use_regex": False},
        ],
        True,
    ),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES], False),
    "gpt-2": ([_BYTES], False),
}
_SPACE = "\u2581"
_SENTENCEPIECE: list[list[dict[str, Any]]] = [
    [{"type": "Metaspace", "replacement": _SPACE, "split": False}],
    [{"type": "Prepend", "prepend": _SPACE}, {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}],
]


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig, rows: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise _refusal(f"a {type(tokenizer).__name__}, which has no tokenizer.json")
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        self._tokenizer, self._rows, self._bpe = tokenizer, rows, description["model"]
        self._steps = [*_flat(description["normalizer"]), *_flat(description["pre_tokenizer"])]
        self._splitting = self._recognised()
        stops = token_ids(tokenizer.eos_token_id) + token_ids(generation.eos_token_id)
        self.stop_tokens = [token for token in dict.fromkeys(stops) if token < len(tokenizer)]

    def _recognised(self) -> str | None:
        """The name of a byte-level splitting, or None for SentencePiece."""
        bpe = self._bpe
        if bpe["type"] != "BPE" or bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"]:
            raise _refusal(f"a {bpe['type']} tokenizer" + " with word affixes" * (bpe["type"] == "BPE"))
        for name, (steps, ignores_merges) in _BYTE_LEVEL.items():
            if _fits(self._steps, steps) and bpe["ignore_merges"] == ignores_merges:
                return name
        if bpe["byte_fallback"] and any(_fits(self._steps, steps) for steps in _SENTENCEPIECE):
            return None
        raise _refusal(f"a tokenizer that splits text with {json.dumps(self._steps, ensure_ascii=False)[:300]}")

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        spellings = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [spellings.get(number, f"[unused {number}]") for number in range(self._rows)]
        writer.add_tokenizer_model("gpt2" if self._splitting else "llama")
        writer.add_tokenizer_pre(self._splitting or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(self._kinds(spellings))
        if self._splitting:
            writer.add_token_merges([" ".join(pair) for pair in self._bpe["merges"]])
        else:
            # llama.cpp merges into the token with the highest score, where tokenizers takes the earliest merge.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._bpe["merges"])))}
            writer.add_token_scores([-float(ranks.get(token, len(self._bpe["merges"]))) for token in tokens])
            writer.add_add_space_prefix(self._steps[0].get("prepend_scheme") != "never")
        self._add_special_tokens(writer)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.get_chat_template())

    def _kinds(self, spellings: dict[int, str]) -> list[gguf.TokenType]:
        kinds = [gguf.TokenType.NORMAL if n in spellings else gguf.TokenType.UNUSED for n in range(self._rows)]
        for number, token in self._tokenizer.added_tokens_decoder.items():
            kinds[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        if not self._splitting:
            for number, spelling in spellings.items():
                if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                    kinds[number] = gguf.TokenType.BYTE
                elif spelling == self._tokenizer.unk_token:
                    kinds[number] = gguf.TokenType.UNKNOWN
        return kinds

    def _add_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        known = [
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
        ]
        # The tokens that training added to the model's own come last, and matter most.
        stops = [*self.stop_tokens[:1], *reversed(self.stop_tokens[1:])]
        known += zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False)
        for add, number in known:
            if number is not None:
                add(number)
        if stops[3:]:
            left_out = ", ".join(tokenizer.convert_ids_to_tokens(stops[3:]))
            log.warning(f"GGUF holds three stop tokens, so these are only in the Modelfile: {left_out}.")
        writer.add_add_bos_token(starts_with_bos(tokenizer))
        writer.add_add_eos_token(False)


def _flat(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [inner for part in step.get("pretokenizers") or step.get("normalizers", []) for inner in _flat(part)]


def _fits(steps: list[dict[str, Any]], patterns: list[dict[str, Any]]) -> bool:
    pairs = zip(steps, patterns, strict=False)
    return len(steps) == len(patterns) and all(step | pattern == step for step, pattern in pairs)


def _refusal(what: str) -> InputError:
    return InputError(
        f"GGUF export does not support {what}. It knows the tokenizers of Llama 2, Llama 3, SmolLM and GPT-2. "
        "Use --format hf, and convert that with llama.cpp's convert_hf_to_gguf.py."
    )
