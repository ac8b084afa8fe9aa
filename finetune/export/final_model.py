"""Saving the trained model or adapter at the top of the run's folder."""

import json
import shutil
import tempfile
from pathlib import Path

from peft import PeftModel
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.errors import TrainingError, first_line


def save_final_model(
    model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, folder: Path, embeddings_grew: bool
) -> None:
    """The file that makes a folder loadable arrives last, so a half-saved model never loads."""
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
            staging = Path(temporary)
            tokenizer.save_pretrained(staging)
            if isinstance(model, PeftModel):
                model.save_pretrained(temporary, save_embedding_layers=embeddings_grew)
                model.generation_config.save_pretrained(staging)
                (staging / "README.md").unlink(missing_ok=True)  # an empty form, which must not replace the user's
            else:
                model.save_pretrained(staging)
                _add_version_4_rope_keys(staging / "config.json")
            for path in sorted(staging.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")):
                if path.suffix == ".safetensors":  # written for the owner alone, so a server could not read it
                    shutil.copymode(folder / "run.json", path)
                path.replace(folder / path.name)
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"Cannot save the model in {folder}: {first_line(error)}. Free some space.") from error


def _add_version_4_rope_keys(path: Path) -> None:
    """transformers 4, and servers built on it, would miss `rope_parameters` and assume a base of 10,000."""
    config = json.loads(path.read_text(encoding="utf-8"))
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
