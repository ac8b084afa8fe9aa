"""The loss per target token on the evaluation data."""

import itertools
import math
from collections.abc import Callable

import torch

from finetune.data.loader import BatchLoader
from finetune.errors import TrainingError
from finetune.model.scorers import Scorer
from finetune.model.work import divide_work
from finetune.parallel.layout import Runner
from finetune.parallel.world import World

# However small --val_batch_size is, the model gets full micro-batches.
_BATCHES_AT_ONCE = 16


def evaluation_loss(
    scorer: Scorer,
    runner: Runner,
    loader: BatchLoader,
    max_batches: int,
    world: World,
    between_chunks: Callable[[], None],
) -> float:
    batches = itertools.islice(loader, max_batches or None)
    total, targets = 0.0, 0
    scorer.model.eval()
    with torch.no_grad(), scorer.active():
        while some := list(itertools.islice(batches, _BATCHES_AT_ONCE)):
            between_chunks()
            work = divide_work(some, scorer, runner.passes_wanted, world)
            total += runner.evaluate(scorer.passes(work.micro_batches))
            targets += work.target_tokens
    if not targets:
        raise TrainingError("The evaluated rows hold no target token. Raise --max_eval_step or --context_length.")
    loss = sum(world.gather_over_data(total)) / targets
    if not math.isfinite(loss):
        raise TrainingError(
            f"The evaluation loss is {loss}. Before step 1, that means damaged weights or an fp16 overflow: "
            "try --mixed_precision no. Later, lower --lr or add --gradient_clipping."
        )
    return loss
