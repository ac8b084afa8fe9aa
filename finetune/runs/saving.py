"""The state of training, to and from checkpoints. One appears under its name only when it is whole and on the disk."""

import logging
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from finetune.errors import InputError, TrainingError, first_line
from finetune.files import publish_folder, remove_folder, write_durably
from finetune.model.precision import LossScale, SavedLossScale
from finetune.parallel.layout import Layout
from finetune.parallel.world import World
from finetune.runs.checkpoints import MANIFEST, TRAINER_STATE, FileEntry, Manifest, trainer_state_json
from finetune.tracking.records import History
from finetune.tracking.run_files import checkpoint_path, checkpoints_in, is_only_a_checkpoint
from finetune.weights.reading import DcpReader

log = logging.getLogger(__name__)


@runtime_checkable
class CompactState(Protocol):
    """An optimizer with a state of its own kind. Checkpoints hold AdamW's plain one, whatever the optimizer."""

    def plain_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]: ...

    def load_plain_state(self, parameter: torch.Tensor, plain: Mapping[str, torch.Tensor]) -> None: ...


@dataclass(frozen=True)
class TrainingState:
    """The data's order, the learning rate and dropout are functions of the step, and need no state of their own."""

    trained: dict[str, nn.Parameter]  # this stage's, with a tied weight under the embedding's name
    names_in_all_stages: frozenset[str]
    optimizer: Optimizer
    loss_scale: LossScale

    @classmethod
    def of(cls, model: nn.Module, layout: Layout, optimizer: Optimizer, loss_scale: LossScale, world: World) -> Self:
        trained = {
            layout.borrowed.get(name, name): weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        names = world.gather_over_stages(list(trained) if world.leads_stage else [])
        return cls(trained, frozenset().union(*names), optimizer, loss_scale)

    def snapshot(self, leads_stage: bool) -> dict[str, torch.Tensor]:
        """Host copies of what this rank writes: its shards, and on a stage's first rank what all its ranks hold alike.

        Of a part that several ranks offer, DCP writes one.
        """
        return {
            key: tensor.detach().to("cpu", copy=True)
            for key, tensor in self._tensors()
            if leads_stage or isinstance(tensor, DTensor)
        }

    def restore(self, reader: DcpReader, loss_scale: SavedLossScale) -> None:
        self.restore_weights(reader)
        for name, parameter in self.trained.items():
            if f"optimizer.{name}.step" in reader.tensors:  # a weight has no state before its first gradient
                self._restore_moments(reader, name, parameter)
        self.loss_scale.restore(loss_scale)

    def restore_weights(self, reader: DcpReader) -> None:
        expected = {f"model.{name}" for name in self.names_in_all_stages}
        if differing := sorted(expected ^ {key for key in reader.tensors if key.startswith("model.")}):
            raise InputError(
                f"{reader.path} holds other weights than this run trains, such as {differing[0]}. "
                "Resume with the model and adapter settings that it was written with."
            )
        reader.load_into({f"model.{name}": parameter.detach() for name, parameter in self.trained.items()})

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A weight at a time, since all the plain moments of a compact optimizer may not fit on the device."""
        for name, parameter in self.trained.items():
            yield f"model.{name}", parameter
            if isinstance(self.optimizer, CompactState):
                moments = self.optimizer.plain_state(parameter)
            else:
                moments = self.optimizer.state.get(parameter, {})
            yield from ((f"optimizer.{name}.{kind}", tensor) for kind, tensor in moments.items())

    def _restore_moments(self, reader: DcpReader, name: str, parameter: nn.Parameter) -> None:
        # DCP fills only what exists, and a new optimizer has no state yet.
        plain = {kind: torch.zeros_like(parameter, dtype=torch.float32) for kind in ("exp_avg", "exp_avg_sq")}
        plain["step"] = torch.zeros((), device=parameter.device)
        reader.load_into({f"optimizer.{name}.{kind}": tensor for kind, tensor in plain.items()})
        if isinstance(self.optimizer, CompactState):
            self.optimizer.load_plain_state(parameter, plain)
        else:
            self.optimizer.state[parameter] = plain


# Set once and for good, since `catch_warnings` is not safe in a background thread.
warnings.filterwarnings("ignore", "torch.distributed is disabled", module="torch.distributed.checkpoint")


class CheckpointWriter:
    def __init__(self, folder: Path, state: TrainingState, run: dict[str, Any], keep: int, world: World) -> None:
        self.seconds_stalled: list[float] = []
        self._folder = folder
        self.state = state
        self._run = run
        self.keep = keep
        self._world = world.for_background()
        self._pending: Future[None] | None = None

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def save(self, history: History, prunes: bool = True) -> None:
        """Copy the state and return. At most one copy is held, so an earlier save has to finish first.

        Step 0, and a step that is already saved, need no checkpoint.
        """
        started = time.perf_counter()
        self.wait()
        path = checkpoint_path(self._folder, history.steps_done)
        if not history.steps_done or self._world.on_main(path.exists):
            return
        tensors = self.state.snapshot(self._world.leads_stage)
        manifest = Manifest(
            step=history.steps_done,
            run=self._run,
            loss_scale=self.state.loss_scale.saved(),
            answers_before=history.answers_before,
            files={},
        )
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = thread.submit(self._write, tensors, manifest, history.copy(), self.keep if prunes else 0)
        thread.shutdown(wait=False)
        self.seconds_stalled.append(time.perf_counter() - started)

    def wait(self) -> None:
        """Return when the last save is on the disk, or raise its error."""
        if self._pending is not None:
            futures.wait([self._pending])  # if this is interrupted, the save is still known to be running
            pending, self._pending = self._pending, None
            pending.result()

    def _write(self, tensors: dict[str, torch.Tensor], manifest: Manifest, history: History, keep: int) -> None:
        world, final = self._world, checkpoint_path(self._folder, manifest.step)
        partial = final.with_name(f".{final.name}.partial")

        def own_files() -> dict[str, FileEntry]:
            with _explained(final):
                return {path.name: FileEntry.of(path) for path in partial.glob(f"__{world.rank}_*")}

        try:
            with _explained(final):
                # Copying ahead would open a CUDA context on GPU 0 from every rank's thread.
                storage = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
                dcp.save(tensors, storage_writer=storage, process_group=world.group, no_dist=world.size == 1)
            tensors.clear()
            for files in world.on_each(own_files):
                manifest.files |= files
            world.on_main(lambda: self._publish(partial, final, manifest, history, keep))
        finally:
            if world.is_main:
                shutil.rmtree(partial, ignore_errors=True)

    def _publish(self, partial: Path, final: Path, manifest: Manifest, history: History, keep: int) -> None:
        plan = self._run["plan"]
        with _explained(final):
            write_durably(partial / TRAINER_STATE, trainer_state_json(history, plan["steps"], plan["steps_per_epoch"]))
            manifest.files |= {name: FileEntry.of(partial / name) for name in (".metadata", TRAINER_STATE)}
            write_durably(partial / MANIFEST, manifest.to_json())
            publish_folder(partial, final)
            log.info(f"Saved {final}.")
            existing = checkpoints_in(self._folder)
            for step in surplus(list(existing), keep, {step: each.rank for step, each in history.evaluations.items()}):
                if is_only_a_checkpoint(existing[step]):
                    remove_folder(existing[step])


def surplus(steps: list[int], keep: int, ranks: Mapping[int, Any]) -> list[int]:
    """All but the newest `keep` checkpoints. The newest and the best stay in any case, and count toward `keep`."""
    evaluated = [step for step in steps if step in ranks]
    kept = {max(steps), min(evaluated, key=ranks.__getitem__, default=max(steps))}
    others = sorted(set(steps) - kept, reverse=True)
    return others[max(keep - len(kept), 0) :] if keep else []


@contextmanager
def _explained(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        cause: BaseException = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
        # torch.save hides the operating system's error behind a cryptic one of its own.
        reason = "the write was cut short" if "inline_container" in str(cause) else first_line(cause)
        raise TrainingError(
            f"Cannot write {checkpoint}: {reason}. Earlier checkpoints are intact. If the disk is full, free some "
            "space or set --keep_checkpoints, and run again with --resume_from_checkpoint auto."
        ) from error
