"""A step's batches as this rank's micro-batches, with the counts of all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.data.loader import Batch
from finetune.data.micro_batches import MicroBatch, cut_by_budget, segments_of
from finetune.parallel.world import World


@dataclass(frozen=True)
class Work:
    micro_batches: list[MicroBatch]  # equally many on every rank
    tokens: int
    target_tokens: int


def divide_work(batches: Sequence[Batch], token_budget: int, wanted: int, world: World) -> Work:
    own = [MicroBatch.of(group, world.device) for group in cut_by_budget(segments_of(batches), token_budget, wanted)]
    own_tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    own_targets = sum(len(micro_batch.targets) for micro_batch in own)
    counts, tokens, targets = zip(*world.gather_over_data((len(own), own_tokens, own_targets)), strict=True)
    fillers = [MicroBatch.filler(world.device) for _ in range(max(counts) - len(own))]
    return Work(own + fillers, sum(tokens), sum(targets))
