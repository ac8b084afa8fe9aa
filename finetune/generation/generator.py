"""Answering prompts: they are dealt to the ranks, and those of like length are batched."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedTokenizerBase, TextStreamer

from finetune.data.tokenizing.encoder import Question
from finetune.forward.lora import forward_replaced, is_plain_lora, lora_forward
from finetune.generation.decoding import Completion, Decoding
from finetune.generation.sampling import Key, Sampling
from finetune.model.architectures import Model, architecture_of, rotary_switch, transformer_of
from finetune.model.loading import quiet_transformers
from finetune.model.precision import Precision
from finetune.parallel.world import World
from finetune.tracking.progress import Tally

GREEDY = Sampling()


class Request(NamedTuple):
    question: Question
    key: Key


class Room(NamedTuple):
    """For one batch. Each new token reads all the weights, so many sequences should share that."""

    sequences: int
    tokens: int  # in the cache, which bounds the memory
    prompt_tokens: float = math.inf  # that go through the layers at once


_USUAL_ROOM = Room(64, 8192)


@dataclass(frozen=True)
class Generator:
    """All ranks call its methods, with the same arguments, and all get the whole result."""

    model: Model
    tokenizer: PreTrainedTokenizerBase
    precision: Precision
    world: World
    room: Room | None = None

    def __post_init__(self) -> None:
        """An answer's tokens come one by one, so the ranks that would split a row take prompts of their own."""
        object.__setattr__(self, "world", replace(self.world, context_size=1))

    def complete(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        sampling: Sampling,
        after_batch: Callable[[int], None] = lambda _: None,
    ) -> list[Completion]:
        """`after_batch` is told how many more are done, on all ranks at the same point."""
        # Under FSDP all ranks have to call the same modules, and an image calls more of them.
        if isinstance(self.model, FSDPModule) and self.world.data_size > 1 and any(r.question.media for r in requests):
            return self._undealt().complete(requests, max_new_tokens, sampling, after_batch)
        dealt = _dealt(requests, max_new_tokens, self.world.data_size)
        hands = [self._batches(hand, requests, max_new_tokens) for hand in dealt]
        own: dict[int, Completion] = {}
        for batches in itertools.zip_longest(*hands, fillvalue=list[int]()):
            if indices := batches[self.world.data_rank]:
                done = self._decode([requests[index] for index in indices], max_new_tokens, sampling)
                own.update(zip(indices, done, strict=True))
            elif self._in_lockstep:
                self._decode([Request(Question([0], {}), Key(0))], max_new_tokens, GREEDY, is_filler=True)
            after_batch(sum(map(len, batches)))
        of_all = {index: each for of_rank in self.world.gather_over_data(own) for index, each in of_rank.items()}
        return [of_all[index] for index in range(len(requests))]

    def answers(
        self,
        questions: Sequence[Question],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        rows: Sequence[int] | None = None,
        tally: Tally | None = None,
    ) -> list[str]:
        """Give their `rows` and a `tally` if these are a part of the questions."""
        requests = list(map(Request, questions, map(Key, range(len(questions)) if rows is None else rows)))
        tally = tally or Tally(len(questions), "prompts answered")
        return [
            answer_text(self.tokenizer, each.tokens)
            for each in self.complete(requests, max_new_tokens, sampling, tally.add)
        ]

    def answer(
        self, request: Request, max_new_tokens: int, sampling: Sampling, show: Callable[[str], None] | None = None
    ) -> str:
        """Each rank computes it, so a whole copy of the model needs no other rank. `show` gets each piece at once."""
        pieces = _Pieces(self.tokenizer, show or (lambda _: None))
        [completion] = self._undealt()._decode([request], max_new_tokens, sampling, pieces.add)  # noqa: SLF001
        pieces.end()  # type: ignore[no-untyped-call]
        return answer_text(self.tokenizer, completion.tokens)

    def _undealt(self) -> "Generator":
        return replace(self, world=World(0, 1, self.world.device))

    @property
    def _in_lockstep(self) -> bool:
        """FSDP gathers the weights for each pass, so a rank that has finished goes on while others have not."""
        return isinstance(self.model, FSDPModule) and self.world.data_size > 1

    @property
    def _selects_rows(self) -> bool:
        return bool(architecture_of(self.model.config.model_type).name)

    def _batches(self, hand: list[int], requests: Sequence[Request], max_new_tokens: int) -> list[list[int]]:
        """A question with images goes alone."""
        room, switch = self.room or _USUAL_ROOM, rotary_switch(self.model.config)
        batches: list[list[int]] = []
        prompts = set[int]()  # of the last batch
        for index in (index for index in hand if not requests[index].question.media):
            length = len(requests[index].question.tokens) + max_new_tokens
            # A long prompt would switch the rotary embedding of the short ones beside it.
            most = 1 if length > (switch or length) else min(room.sequences, room.tokens // length)
            prompt = requests[index].key.row if self._selects_rows else index
            is_too_wide = prompt not in prompts and (len(prompts) + 1) * length > room.prompt_tokens
            if not batches or len(batches[-1]) >= most or is_too_wide:
                batches.append([])
                prompts.clear()
            prompts.add(prompt)
            batches[-1].append(index)
        return batches + [[index] for index in hand if requests[index].question.media]

    def _decode(
        self,
        requests: list[Request],
        max_new_tokens: int,
        sampling: Sampling,
        on_token: Callable[[int], None] | None = None,
        is_filler: bool = False,
    ) -> list[Completion]:
        device, selects_rows = self.world.device, self._selects_rows
        asked = [tuple(each.question.tokens) for each in requests]
        prompts = list(dict.fromkeys(asked)) if selects_rows else asked
        width, row_of = max(map(len, prompts)), {prompt: row for row, prompt in enumerate(prompts)}
        # A row is padded with a token that it has anyway, since the repetition penalty knows no mask.
        input_ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)

        def goes_on(is_busy: bool) -> bool:
            return any(self.world.gather(is_busy and not is_filler)) if self._in_lockstep else is_busy

        rows, keys = [row_of[prompt] for prompt in asked], [each.key for each in requests]
        with self._ready():
            completions: list[Completion] = self.model.generate(  # type: ignore[operator]
                input_ids=input_ids,
                attention_mask=mask,
                max_new_tokens=max_new_tokens,
                pad_token_id=self.tokenizer.eos_token_id,
                use_cache=True,
                custom_generate=Decoding(rows, keys, sampling, max_new_tokens, selects_rows, goes_on, on_token),
                # Whatever the model's own generation config prefers.
                **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0},
                **({"cache_implementation": "dynamic"} if selects_rows else {}),
                **{key: value.to(device) for key, value in requests[0].question.media.items()},
            )
        return completions

    @contextmanager
    def _ready(self) -> Iterator[None]:
        transformer, device = transformer_of(self.model), self.world.device

        def move_back(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            """`generate` moves each pass's inputs to the model's first weight, which offloading keeps on the host."""
            return arguments, send_to_device(keywords, device, skip_keys=["past_key_values", "cache"])

        self.model.eval()
        with (
            torch.no_grad(),
            self.precision.autocast(device),
            quiet_transformers(),
            transformer.register_forward_pre_hook(move_back, with_kwargs=True),
            warnings.catch_warnings(),
            ExitStack() as stack,
        ):
            warnings.filterwarnings("ignore", r"You are calling \.generate\(\) with the `input_ids` being on a device")
            layer: Any
            for layer in transformer.modules():
                if is_plain_lora(layer) and "forward" not in vars(layer):
                    stack.enter_context(forward_replaced(layer, partial(lora_forward, layer)))
            yield


def _dealt(requests: Sequence[Request], max_new_tokens: int, ranks: int) -> list[list[int]]:
    """Equal tokens for each rank, in one range of lengths so that it pads little. A row's sequences stay together."""
    of_rows: dict[int, list[int]] = {}
    for index, request in enumerate(requests):
        of_rows.setdefault(request.key.row, []).append(index)
    groups = sorted(of_rows.values(), key=lambda group: len(requests[group[0]].question.tokens))
    costs = [len(group) * (len(requests[group[0]].question.tokens) + max_new_tokens) for group in groups]
    hands, total = [list[int]() for _ in range(ranks)], sum(costs)
    for group, cost, end in zip(groups, costs, itertools.accumulate(costs), strict=True):
        hands[(2 * end - cost) * ranks // (2 * total)] += group
    return hands


def answer_text(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def prompt_text(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    """Just as the model saw it. Only a start token before plain text is left out, since tokenizers add that."""
    is_plain = tokens[:1] == [tokenizer.bos_token_id] and not set(tokens[1:]) & tokenizer.added_tokens_decoder.keys()
    shown = tokens[1:] if is_plain else tokens
    return str(tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False))


class _Pieces(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._show, self._has_begun = show, False

    def add(self, token: int) -> None:
        self.put(torch.tensor([token]))  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self._has_begun else text.lstrip()
        self._has_begun |= bool(text)
        self._show(text)
