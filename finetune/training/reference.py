"""The reference's log-probabilities. Fixed answers are scored before the first step, and rollouts as they come."""

import io
import logging
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.build import build_model, choose_method
from finetune.config.schema import Settings
from finetune.data.cache import digest
from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import Share
from finetune.data.samples import Samples
from finetune.errors import TrainingError
from finetune.files import write_durably
from finetune.forward.base import Forward
from finetune.forward.execution import Execution
from finetune.forward.self_check import choose_forward
from finetune.model.architectures import splits_tokens
from finetune.model.precision import Precision
from finetune.objectives.base import Score
from finetune.objectives.grpo import Grpo
from finetune.objectives.preference import Preference
from finetune.objectives.scoring import SequenceScorer, by_target
from finetune.parallel.context import context_group
from finetune.parallel.layout import local_part
from finetune.parallel.world import World
from finetune.tracking.progress import Tally

log = logging.getLogger(__name__)

_CACHE_VERSION = 1
_SECONDS_BETWEEN_SAVES = 300

Work = tuple[BatchLoader, range]  # steps whose loss is taken together


class ReferenceScores:
    """The cache has a file for each model and data set, which grows with what runs ask of it."""

    def __init__(self, cache_root: Path, model: Sequence[str], loaders: Sequence[BatchLoader], world: World) -> None:
        data = [loader.dataset.fingerprint() for loader in loaders]
        self._path = cache_root / "references" / f"{digest([str(_CACHE_VERSION), *model, *data])}.npz"
        self._world = world
        self.log_probs, self._finished = world.on_main(self._read)

    def complete(self, objective: Preference, works: Sequence[Work], new_scorer: Callable[[], Score]) -> None:
        """Score what these steps need and the cache lacks. The scorer is asked for only then."""
        loaders = dict.fromkeys(loader for loader, _ in works)
        asked = digest(
            [
                type(objective).__name__,
                str([each.schedule.batching for each in loaders]),
                *(str(steps) for _, steps in works),
            ]
        )
        if asked in self._finished:
            log.info("The reference's scores are in the cache.")
            return
        log.info("Scoring the reference, once.")
        scorer, tally, saved_at = cache(new_scorer), Tally(len(works), "steps scored"), time.monotonic()
        for loader, steps in works:
            for share in objective.sequences(loader, steps):
                lacks = any(each.identity not in self.log_probs for group in share.groups for each in group)
                for identity, log_prob in scorer()(share) if any(self._world.gather(lacks)) else ():
                    if not np.isfinite(log_prob):
                        raise TrainingError(f"The reference gives an answer {log_prob}. Try --mixed_precision no.")
                    self.log_probs.setdefault(identity, log_prob)
            tally.add(1)
            if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:
                self._save()
                saved_at = time.monotonic()
        self._finished.add(asked)
        self._save()

    def _read(self) -> tuple[dict[int, float], set[str]]:
        with suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile), np.load(self._path) as stored:
            pairs = zip(stored["identities"].tolist(), stored["log_probs"].tolist(), strict=True)
            return dict(pairs), set(stored["finished"].tolist())
        return {}, set()

    def _save(self) -> None:
        if not self._world.is_main:
            return
        identities, content = np.fromiter(self.log_probs, np.uint64), io.BytesIO()
        log_probs = np.fromiter(self.log_probs.values(), np.float32)
        np.savez(content, identities=identities, log_probs=log_probs, finished=sorted(self._finished))
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(self._path, content.getvalue())
        except OSError as error:
            log.warning(f"Cannot keep the reference's scores in {self._path.parent}: {error.strerror}.")


def load_reference(
    settings: Settings,
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    samples: Samples,
    precision: Precision,
    execution: Execution,
    world: World,
) -> SequenceScorer:
    """--reference_model, laid out as the trained model is."""
    tiles = execution.tiles_layers and splits_tokens(settings, config)
    execution = replace(execution, checkpointed_part=0.0, offloads_embeddings=False, tiles_layers=tiles)
    own_world = world if settings.shards_model else World(0, 1, world.device)  # a copy that never trains needs no DDP
    built = build_model(settings, config, choose_method(settings, config), tokenizer, precision, own_world, execution)
    model, length = built.model, settings.context_length
    forward = choose_forward(model, model, precision, samples, length, execution, world, None, context_group(world))
    return SequenceScorer(forward, built.layout.runner, world)


class StartingWeights:
    """A copy of this rank's part of all that trains. For an adapter, that is all the memory which a reference takes."""

    def __init__(self, model: nn.Module, device: str | None = None) -> None:
        self._trained = [each for each in model.parameters() if each.requires_grad]
        self._others = [local_part(each).to(device, copy=True) for each in self._trained]

    def restore(self) -> None:
        for weight, start in zip(self._trained, self._others, strict=True):
            local_part(weight).copy_(start)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for at, weight in enumerate(map(local_part, self._trained)):
            held = weight.clone()
            weight.copy_(self._others[at])
            self._others[at] = held


def of_rollouts(
    objective: Grpo, forward: Forward, world: World, start: StartingWeights | None
) -> Callable[[Share], dict[int, Tensor]]:
    """`forward` is that of --reference_model, or that of the trained model with its `start`."""

    def log_probs(share: Share) -> dict[int, Tensor]:
        with start.in_place() if start else nullcontext():
            return by_target(partial(objective.log_probs, forward), forward, world, share)

    return log_probs
