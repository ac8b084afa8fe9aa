"""The state of training, to and from a checkpoint's tensors."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from finetune.errors import InputError
from finetune.model.loss_scale import LossScale
from finetune.parallel.layout import Layout
from finetune.parallel.world import World
from finetune.weights.dcp_reader import DcpReader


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
        tensors: dict[str, torch.Tensor] = {}
        for name, parameter in self.trained.items():
            tensors[f"model.{name}"] = parameter
            moments = self.optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{name}.{kind}": tensor for kind, tensor in moments.items()}
        return {
            key: tensor.detach().to("cpu", copy=True)
            for key, tensor in tensors.items()
            if leads_stage or isinstance(tensor, DTensor)
        }

    def restore(self, reader: DcpReader, loss_scale: LossScale) -> None:
        targets = {f"model.{name}": parameter.detach() for name, parameter in self.trained.items()}
        expected = {f"model.{name}" for name in self.names_in_all_stages}
        if differing := sorted(expected ^ {key for key in reader.tensors if key.startswith("model.")}):
            raise InputError(
                f"{reader.path} holds other weights than this run trains, such as {differing[0]}. "
                "Resume with the model and adapter settings that it was written with."
            )
        # DCP fills only what exists, and a new optimizer has no state yet.
        for key, entry in reader.tensors.items():
            name, _, kind = key.removeprefix("optimizer.").rpartition(".")
            if key.startswith("optimizer.") and name in self.trained:
                parameter = self.trained[name]
                targets[key] = self.optimizer.state[parameter][kind] = (
                    torch.zeros_like(parameter)
                    if entry.size == parameter.shape
                    else torch.zeros(entry.size, dtype=entry.properties.dtype, device=parameter.device)
                )
        reader.load_into(targets)
        self.loss_scale.scale, self.loss_scale.good_steps = loss_scale.scale, loss_scale.good_steps
