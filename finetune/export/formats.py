"""The three formats of an export. Each is checked in full before anything is written."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from finetune.config.dataset_names import listed
from finetune.config.flags import as_flags
from finetune.config.schema import Settings
from finetune.config.verb_settings import ExportSettings
from finetune.errors import InputError
from finetune.export.gguf_file import GgufFile
from finetune.export.hub import files_in, upload
from finetune.export.ollama import modelfile, render
from finetune.export.pretrained import (
    in_stored_form,
    ties_of,
    unused_tensors,
    warn_of_bare_adapter,
    without_repeats,
    write_adapter,
    write_model,
    write_tokenizer,
)
from finetune.export.trained import Trained, open_trained
from finetune.model.architectures import auto_class, idle_modules, sees_images
from finetune.model.loading import quiet_transformers
from finetune.model.precision import DTYPES
from finetune.model.rope import stretched_values
from finetune.runs.stored import open_run
from finetune.tracking.console import counted
from finetune.weights.lazy import stream
from finetune.weights.rule_syntax import Rule
from finetune.weights.rules import apply_rules

log = logging.getLogger(__name__)


_USAGE = {
    "hf": """from transformers import pipeline

answer = pipeline("text-generation", "FOLDER")""",
    "adapter": """from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained("FOLDER")
tokenizer = AutoTokenizer.from_pretrained("FOLDER")""",
    "gguf": """llama-cli --model model.gguf
ollama create tuned --file Modelfile""",
}
# AutoPeftModelForCausalLM may load the language model alone, whose layers have other names.
_ON_A_MULTIMODAL_BASE = """from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

name = PeftConfig.from_pretrained("FOLDER").base_model_name_or_path
base = AutoModelForImageTextToText.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained("FOLDER")
{growing}model = PeftModel.from_pretrained(base, "FOLDER")"""

_ON_A_SCALED_BASE = """from peft import PeftConfig, PeftModel
from transformers import AutoConfig, {model_class}, AutoTokenizer

name = PeftConfig.from_pretrained("FOLDER").base_model_name_or_path
config = AutoConfig.from_pretrained(name)
# The adapter was trained with this RoPE scaling, which peft does not apply by itself.
config.get_text_config().update({values})
base = {model_class}.from_pretrained(name, config=config)
tokenizer = AutoTokenizer.from_pretrained("FOLDER")
{growing}model = PeftModel.from_pretrained(base, "FOLDER")"""


Write = Callable[[Path], None]


def prepare_export(settings: ExportSettings, rules: list[Rule]) -> Write:
    """The function that writes the export into a folder."""
    trained = open_trained(open_run(settings.checkpoint), settings)
    if settings.format == "hf":
        write_weights = _hf(trained, settings, rules)
    else:
        write_weights = (_adapter if settings.format == "adapter" else _gguf)(trained, settings)

    def write(folder: Path) -> None:
        log.info(f"Exporting {trained.origin.path} as {settings.format}.")
        with quiet_transformers():
            if settings.format != "gguf":
                write_tokenizer(folder, trained.processor)
            if trained.origin.prompt_format:
                trained.origin.prompt_format.save(folder)
            (folder / "README.md").write_text(model_card(trained, settings, rules), encoding="utf-8")
            write_weights(folder)

    return write


def _hf(trained: Trained, settings: ExportSettings, rules: list[Rule]) -> Write:
    model, plain = trained.transformer, trained.plain_plan(DTYPES.get(settings.dtype))
    ruled = apply_rules(plain, rules)
    if not ruled:
        raise InputError(f"The rules in {settings.rules} drop every tensor. Keep at least one.")
    plan = without_repeats(ruled, ties_of(model))
    if {name: lazy.meta.shape for name, lazy in ruled.items()} == {name: old.meta.shape for name, old in plain.items()}:
        plan = in_stored_form(plan, model)
        plan |= unused_tensors(model, trained.base, plan)
    else:
        log.warning("The rules change names or shapes, so the export is not what plain transformers expects.")
    return lambda folder: write_model(
        folder, model, plan, stream(plan), always_index=True, revision=trained.base.revision
    )


def _adapter(trained: Trained, settings: ExportSettings) -> Write:
    if (model := trained.adapted) is None:
        raise InputError(f"{trained.origin.path} holds a whole model and no adapter. Use --format hf or gguf.")
    plan = trained.adapter_plan(DTYPES.get(settings.dtype))

    def write(folder: Path) -> None:
        if record := trained.origin.base:
            record.save(folder)
        write_adapter(folder, model, plan, stream(plan))
        warn_of_bare_adapter(trained.base, settings.output_dir)

    return write


def _gguf(trained: Trained, settings: ExportSettings) -> Write:
    file = GgufFile(trained, settings.dtype)
    for_ollama = modelfile(file.NAME, trained.tokenizer, file.vocabulary.stop_tokens)

    def write(folder: Path) -> None:
        (folder / "Modelfile").write_text(for_ollama, encoding="utf-8")
        file.write(folder / file.NAME)

    return write


def model_card(trained: Trained, settings: ExportSettings, rules: list[Rule]) -> str:
    library = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}[settings.format]
    task = "image-text-to-text" if sees_images(trained.transformer.config) else "text-generation"
    header = {"library_name": library, "pipeline_tag": task}
    base = trained.origin.run.get("settings", {}).get("model_name", "")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not Path(base).exists():
        header["base_model"] = base
    sections = [f"---\n{yaml.safe_dump(header)}---", "# A fine-tuned model"]
    if trained.origin.run:
        facts: dict[str, object] = {"base model": header.get("base_model", Path(base).name)}
        facts |= {"revision": own} if (own := trained.origin.run["settings"].get("revision")) else {}
        facts |= _training(trained)
        sections += ["## Training", _fenced(yaml.safe_dump(facts, sort_keys=False, allow_unicode=True), "yaml")]
    usage = _USAGE[settings.format].replace("text-generation", task)
    growing = "base.resize_token_embeddings(len(tokenizer))\n" * (len(trained.tokenizer) > trained.stored_rows)
    if settings.format == "adapter" and trained.base.rope_scaling:
        config = trained.transformer.config
        model_class, values = auto_class(config).__name__, stretched_values(config)
        usage = _ON_A_SCALED_BASE.format(model_class=model_class, values=values, growing=growing)
    elif task != "text-generation":
        usage = (
            usage.replace("ForCausalLM", "").replace("AutoTokenizer", "AutoProcessor").replace("tokenizer", "processor")
        )
    elif settings.format == "adapter" and idle_modules(trained.transformer):
        usage = _ON_A_MULTIMODAL_BASE.format(growing=growing)
    elif settings.format == "hf":
        has_template = bool(trained.tokenizer.chat_template)
        usage += '\nanswer([{"role": "user", "content": "YOUR TEXT"}])' if has_template else '\nanswer("YOUR TEXT")'
    sections += ["## Use", _fenced(usage, "sh" if settings.format == "gguf" else "python")]
    if "YOUR TEXT" in (prompt := render(trained.tokenizer, [("user", "YOUR TEXT")]) or ""):
        sections += ["The chat template puts a message into this prompt:", _fenced(prompt, "text")]
    if rules:
        sections += ["## Rules applied to the tensors", _fenced("\n".join(rule.text for rule in rules), "text")]
    return "\n\n".join(sections) + "\n"


def _training(trained: Trained) -> dict[str, object]:
    origin = trained.origin
    settings = origin.run["settings"]
    facts = {
        "data": ", ".join(Path(source).name for source in listed(settings["dataset"])),
        "method": _method(origin.run),
        **({"objective": settings["objective"]} if settings.get("objective", "sft") != "sft" else {}),
        **({"RoPE scaling": settings["rope_scaling"]} if settings.get("rope_scaling") else {}),
        "steps": origin.steps or origin.run["plan"]["steps"],
        "learning rate": settings["lr"],
    }
    for earlier in origin.run.get("earlier_settings", ()):
        facts[f"up to step {earlier['until_step']}"] = earlier["settings"]
    key, name = (
        ("eval_reward", "held-out reward") if settings.get("objective") == "grpo" else ("eval_loss", "evaluation loss")
    )
    losses = {record["step"]: record[key] for record in origin.records if key in record}
    for label, step in {f"{name} before": 0, name: origin.steps}.items():
        if step in losses:
            facts[label] = round(losses[step], 4)
    return facts


def _method(run: dict[str, Any]) -> str:
    settings = run["settings"]
    if settings.get("freeze_LLM_only"):
        return "all weights but the language model's"
    if settings.get("freeze_layers"):
        return f"all weights but those of the first {counted(settings['num_freeze_layers'], 'layer')}"
    if not settings["use_peft"]:
        return "all weights"
    adapter = run.get("adapter", settings["lora_config"])
    if "adapter_len" in adapter:
        method = f"LLaMA-Adapter of length {adapter['adapter_len']} on {counted(adapter['adapter_layers'], 'layer')}"
    else:
        targets = ", ".join((*listed(adapter["target_modules"] or None), *(adapter.get("target_parameters") or ())))
        method = f"{'DoRA' if adapter.get('use_dora') else 'LoRA'} of rank {adapter['r']} on {targets}"
    bits = settings.get("quantization")
    kind = settings["quantization_config"]["quant_type"] if bits == "4bit" else "int8"
    return f"{method}, over {kind} weights" if bits else method


def _fenced(text: str, language: str) -> str:
    """Inside a fence that is longer than any in the text, nothing is Markdown or HTML."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"


def publish_run(folder: Path, names: list[str], repository: str, run: Settings) -> str:
    """Upload these files of a run's final model, with its card. No record of the run's data goes along."""
    kind: Any = "adapter" if "adapter_config.json" in names else "hf"
    retry = {"checkpoint": str(folder), "format": kind, "output_dir": f"{folder}-export"}
    settings = ExportSettings(**retry, trust_remote_code=run.trust_remote_code)
    card = model_card(open_trained(open_run(str(folder)), settings), settings, [])
    again = (
        retry
        | {"push_to_hub": repository}
        | run.model_dump(include={"hub_private", "trust_remote_code"}, exclude_defaults=True)
    )
    command = f"finetune export {as_flags(again)}"
    return upload(repository, files_in(folder, names) | {"README.md": card.encode()}, command)
