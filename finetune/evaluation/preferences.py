"""Each held-out row's loss and rewards under a preference objective, from whole answers' log-probabilities."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import MicroBatch, Share
from finetune.errors import TrainingError
from finetune.evaluation.metrics import Scores
from finetune.objectives.base import Score
from finetune.objectives.preference import Preference
from finetune.tracking.progress import Tally


def log_probs_of(objective: Preference, loader: BatchLoader, score: Score) -> dict[int, float]:
    """By identity, of all that the objective scores."""
    found, tally = dict[int, float](), Tally(len(loader.dataset) * (1 + (not loader.dataset.has_pairs)), "rows scored")
    for share in objective.sequences(loader, range(loader.schedule.steps_per_epoch)):
        found.update(scored := score(share))
        tally.add(len(scored) // (1 + loader.dataset.has_pairs))
    if not np.isfinite(list(found.values())).all():
        raise TrainingError(
            "An answer's log-probability is not finite. Try --mixed_precision no, or another checkpoint."
        )
    return found


def with_rewards(scores: Scores, objective: Preference, loader: BatchLoader, log_probs: Mapping[int, float]) -> Scores:
    """`loader` gives all samples in their order."""

    def looked_up(share: Share) -> list[tuple[int, float]]:
        return [(each.identity, log_probs[each.identity]) for group in share.groups for each in group]

    steps, columns = range(loader.schedule.steps_per_epoch), []
    objective.begin(loader, steps, looked_up)
    for share in loader.shares(steps):
        batch = MicroBatch.of([each for group in share.groups for each in group], torch.device("cpu"))
        own = torch.tensor([log_probs[each] for each in batch.identities])
        losses, figures = objective.of_rows(objective.answers(own, batch))
        columns.append(torch.stack([losses, *figures]))
    losses, *of_figures = torch.cat(columns, 1).double().numpy()
    named = dict(zip(objective.figure_names, of_figures, strict=True))
    means = objective.derived({name: float(np.nanmean(own)) for name, own in named.items() if not np.isnan(own).all()})
    return replace(
        scores,
        losses=losses,
        targets=np.ones_like(losses),
        figures={f"eval_{name}": value for name, value in means.items()},
        of_rows={f"eval_{name}": own for name, own in named.items() if not np.isnan(own).any()},
    )
