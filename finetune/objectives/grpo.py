"""Group relative policy optimization (arXiv 2402.03300), with each token weighted alike (2503.14476).

For each sampled token, -rho A + beta (exp(d) - d - 1). A is the completion's reward less its group's mean, over the
group's standard deviation. d is the reference's log-probability less the model's. rho is the ratio to the model that
sampled. A rollout serves one update, so rho is 1, with the gradient of the log-probability, and is never clipped.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.config.schema import Settings
from finetune.data.loader import BatchLoader, completion_segment
from finetune.data.micro_batches import Group, MicroBatch, Share, sent, target_count
from finetune.data.samples import Samples
from finetune.data.schedule import Span, deal
from finetune.errors import TrainingError, is_out_of_memory
from finetune.forward.base import Forward
from finetune.forward.head import target_log_probs
from finetune.generation.rollouts import Rollout, Rollouts, mean_figures
from finetune.generation.sampling import Key, Sampling
from finetune.objectives.base import Figures, Objective

log = logging.getLogger(__name__)

_SMALLEST_DEVIATION = 1e-4
_SHOWN_OF_EACH_KIND = 2
_NEARLY_ALL, _STEPS_WATCHED = 0.9, 5


class Grpo(Objective):
    drops_out = False
    has_falling_loss = False
    rollouts: Rollouts
    reference: Callable[[Share], Mapping[int, Tensor]]  # the log-probabilities of each sequence's targets

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.figure_names = ("kl",) if settings.beta else ()
        self._sampling = Sampling.of(settings, settings.seed, for_rollouts=True)
        self._watch = _Watch(settings)

    def share(self, loader: BatchLoader, index: int) -> Share:
        settings, samples, size = self.settings, loader.dataset, self.settings.num_generations
        keys = [Key(row.sample, index + 1, place) for [row] in loader.schedule.step(index) for place in range(size)]
        rollouts = self._sampled(samples, keys, index)
        groups = [range(first, first + size) for first in range(0, len(rollouts), size)]
        of_groups = [advantages([rollouts[at].reward.total for at in group]) for group in groups]
        self._advantages = [each for own in of_groups for each in own]

        totals = [each.reward.total for each in rollouts if each.reward.total is not None]
        self.step_figures = mean_figures(rollouts) | {"equal_reward_share": fmean(not any(own) for own in of_groups)}
        self.step_figures |= {"reward_std": stdev(totals)} if len(totals) > 1 else {}
        is_last = index + 1 == self.rollouts.total_steps
        self._watch.add(self.step_figures, is_last)
        is_logged = is_last or not index or (index + 1) % settings.logging_steps == 0
        self.completions = self._best_and_worst(rollouts, samples) if is_logged else ()

        # Without an advantage, only the divergence and the experts' balance have a gradient.
        needs_all = bool(settings.beta or settings.router_loss_weight)
        useful = [own for group in groups if (own := [at for at in group if needs_all or self._advantages[at]])]
        return self._dealt(rollouts, useful)

    def _sampled(self, samples: Samples, keys: list[Key], index: int) -> list[Rollout]:
        try:
            return self.rollouts.of(samples, keys, self._sampling, index)
        except TrainingError as error:
            raise TrainingError(
                f"Step {index + 1}: {error} Checkpoints are intact, and --resume_from_checkpoint auto goes on."
            ) from error.__cause__
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                f"Step {index + 1} ran out of memory while sampling. With a lower --device_memory, fewer sequences are "
                "sampled at once, which leaves the result as it is."
            ) from error

    def _dealt(self, rollouts: list[Rollout], groups: list[list[int]]) -> Share:
        """By what is left to compute, whichever rank sampled it. The first rank counts what nobody computes."""
        world = self.rollouts.generator.world
        costs = [len(rollouts[group[0]].prompt) + sum(len(rollouts[at].tokens) for at in group) for group in groups]
        hand = deal([[Span(number, 0, cost)] for number, cost in enumerate(costs)], world.data_size, len(groups))
        own = [
            tuple(completion_segment(*rollouts[at][:3], identity=at) for at in groups[span.sample])
            for [span] in hand[world.data_rank]
        ]
        sampled = sum(len(each.tokens) for each in rollouts)
        tokens = sampled + sum(len(each.prompt) for each in rollouts)
        skipped = sampled - sum(len(rollouts[at].tokens) for group in groups for at in group)
        return Share(own, *((0, 0) if world.data_rank else (tokens, skipped)), may_part_groups=True)

    def _best_and_worst(self, rollouts: list[Rollout], samples: Samples) -> list[dict[str, Any]]:
        distinct = {(each.sample, each.text): each for each in rollouts if each.reward.total is not None}
        ranked = sorted(distinct.values(), key=lambda each: -(each.reward.total or 0))
        kinds = {"best": ranked[:_SHOWN_OF_EACH_KIND], "worst": ranked[_SHOWN_OF_EACH_KIND:][-_SHOWN_OF_EACH_KIND:]}
        return [{"kind": kind, **self.rollouts.shown(each, samples)} for kind, own in kinds.items() for each in own]

    def prepare(self, share: Share) -> None:
        self._of_reference = self.reference(share) if self.settings.beta else {}

    def count(self, group: Group) -> int:
        return target_count(group)

    def log_probs(self, forward: Forward, batch: MicroBatch) -> Tensor:
        """At the temperature that the tokens were sampled at."""
        temperature, count = self._sampling.temperature, sum(batch.target_counts)
        if temperature == 1:
            return forward.log_probs(batch)[:count]
        return forward.from_logits(batch, lambda logits, own: target_log_probs(logits / temperature, own))[:count]

    def loss(self, forward: Forward, batch: MicroBatch) -> Tensor:
        log_probs = self.log_probs(forward, batch)
        of_tokens = np.repeat([self._advantages[each] for each in batch.identities], batch.target_counts)
        ratios = (log_probs - log_probs.detach()).exp()
        loss = -(ratios * sent(torch.from_numpy(of_tokens).float(), log_probs.device)).sum()
        if not self.settings.beta:
            return loss
        gaps = torch.cat([self._of_reference[each] for each in batch.identities]) - log_probs
        divergences = gaps.expm1() - gaps
        self.note(batch, [divergences])
        return loss + self.settings.beta * divergences.sum()


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """A completion that no function rewards is left out of the comparison."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = fmean(known), stdev(known) + _SMALLEST_DEVIATION
    return [0.0 if reward is None else (reward - mean) / deviation for reward in rewards]


class _Watch:
    """Warns once of each way in which several steps in a row teach little."""

    def __init__(self, settings: Settings) -> None:
        self._recent: deque[Figures] = deque(maxlen=_STEPS_WATCHED)
        self._findings = {
            "equal_reward_share": "of the prompts got one reward for all their completions, and so taught nothing. "
            "If that is the best reward, the task is learned, or needs harder prompts. Otherwise give partial credit, "
            "raise --num_generations or --temperature, or first teach the format with --objective sft.",
            "truncated_share": f"of the completions were cut off at --max_new_tokens {settings.max_new_tokens}. "
            "Raise that, or add a reward for ending sooner, such as --reward length.",
        }

    def add(self, figures: Figures, is_last: bool) -> None:
        self._recent.append(figures)
        for name in list(self._findings) if is_last or len(self._recent) == _STEPS_WATCHED else ():
            if (share := fmean(each[name] for each in self._recent)) >= _NEARLY_ALL:
                log.warning(f"In the last steps, {share:.0%} {self._findings.pop(name)}")
