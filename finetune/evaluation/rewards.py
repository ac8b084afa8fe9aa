"""The reward that held-out prompts earn. Its negative is the evaluation loss, so that lower is better, as elsewhere."""

from collections.abc import Callable, Sequence

import numpy as np

from finetune.data.loader import BatchLoader
from finetune.data.samples import Samples
from finetune.errors import TrainingError
from finetune.evaluation.metrics import Scores
from finetune.generation.generator import GREEDY
from finetune.generation.rollouts import Rollouts, mean_figures
from finetune.generation.sampling import Key, Sampling
from finetune.tracking.progress import Tally


def reward_scores(
    rollouts: Rollouts,
    samples: Samples,
    rows: Sequence[int],
    sampling: Sampling,
    between_chunks: Callable[[], None] = lambda: None,
) -> Scores:
    """One answer to each. A reward that changes with the step is taken as at the run's end, so that all compare."""
    tally = Tally(len(rows), "prompts answered")

    def after_batch(count: int) -> None:
        tally.add(count)
        between_chunks()

    found = rollouts.of(samples, list(map(Key, rows)), sampling, rollouts.total_steps, after_batch)
    means = mean_figures(found)
    if "reward" not in means:
        raise TrainingError("The rewards return None for every evaluation row. Give rows that they apply to.")
    of_each = [rollout.figures for rollout in found]
    of_rows = {f"eval_{name}": np.array([figures.get(name, np.nan) for figures in of_each]) for name in means}
    return Scores(
        losses=-np.nan_to_num(of_rows["eval_reward"]),
        targets=np.isfinite(of_rows["eval_reward"]).astype(np.float64),
        answers=[rollout.text.strip() for rollout in found],
        figures={f"eval_{name}": value for name, value in means.items()},
        of_rows=of_rows,
    )


def reward_as_loss(
    rollouts: Rollouts, loader: BatchLoader, steps: range, between_chunks: Callable[[], None] = lambda: None
) -> tuple[float, dict[str, float]]:
    rows = [span.sample for index in steps for [span] in loader.schedule.step(index)]
    figures = reward_scores(rollouts, loader.dataset, rows, GREEDY, between_chunks).figures
    return 0.0 - figures["eval_reward"], figures
