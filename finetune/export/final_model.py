"""Saving the trained model or adapter at the top of the run's folder."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.data.prompt_format import PromptFormat
from finetune.errors import TrainingError, first_line
from finetune.parallel.world import World
from finetune.tracking.durable import flush
from finetune.weights.gather import gather_on_main

_MAKES_LOADABLE = ("config.json", "adapter_config.json")


def save_final_model(
    model: PreTrainedModel | PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt_format: PromptFormat,
    folder: Path,
    embeddings_grew: bool,
    world: World,
) -> None:
    """All ranks call this. The file that makes a folder loadable arrives last, so a half-saved model never loads."""
    tensors = gather_on_main(_tensors_to_save(model, embeddings_grew), world)

    def write(staging: Path) -> None:
        tokenizer.save_pretrained(staging)
        prompt_format.save(staging)
        if isinstance(model, PeftModel):
            model.save_pretrained(str(staging), state_dict=tensors, save_embedding_layers=embeddings_grew)
            model.generation_config.save_pretrained(staging)
            (staging / "README.md").unlink(missing_ok=True)  # an empty form, which must not replace the user's
        else:
            model.save_pretrained(staging, state_dict=tensors)
            _add_version_4_rope_keys(staging / "config.json")

    def write_and_publish() -> None:
        try:
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
                write(Path(staging))
                _publish(Path(staging), folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"Cannot save the model in {folder}: {first_line(error)}. "
                "If the disk is full, free some space, and run again with --resume_from_checkpoint auto."
            ) from error

    world.on_main(write_and_publish)


def _tensors_to_save(model: PreTrainedModel | PeftModel, embeddings_grew: bool) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
    if not isinstance(model, PeftModel):
        first_names = {tensor: name for name, tensor in reversed(tensors.items())}
        return {name: tensor for name, tensor in tensors.items() if first_names[tensor] == name}
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if embeddings_grew else ()
    grown = {parameter for end in ends for parameter in end.parameters()}
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or tensor in grown}


def _publish(staging: Path, folder: Path) -> None:
    staged = sorted(staging.iterdir(), key=lambda path: path.name in _MAKES_LOADABLE)
    for path in staged:
        if path.suffix == ".safetensors":  # written for the owner alone, so a server could not read it
            shutil.copymode(staged[-1], path)
        flush(path)
    # A resumed run replaces its earlier model, whose shards may have other names.
    for stale in [
        folder / staged[-1].name,
        *folder.glob("model.safetensors*"),
        *folder.glob("model-*-of-*.safetensors"),
    ]:
        stale.unlink(missing_ok=True)
    for path in staged:
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)
    flush(folder)


def _add_version_4_rope_keys(path: Path) -> None:
    """transformers 4, and servers built on it, would miss `rope_parameters` and assume a base of 10,000."""
    config = json.loads(path.read_text(encoding="utf-8"))
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
