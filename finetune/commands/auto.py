"""`--auto`: the rules that choose what the user has not given. docs/auto.md has their reasons and their evidence."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from transformers import PretrainedConfig

from finetune.config.data_settings import FormatSettings
from finetune.config.dataset_names import expanded
from finetune.config.flags import given_values
from finetune.config.load import changed
from finetune.config.schema import Settings
from finetune.data.peeking import ROWS_SEEN, Peek
from finetune.data.preparation import Splits
from finetune.data.prompt_format import FILE_NAME as PROMPT_FORMAT_FILE
from finetune.data.schedule import Batching, Schedule
from finetune.data.tokenizing.encoder import Encoder
from finetune.evaluation.answering import labels_of, some_references
from finetune.generation.generator import answer_text
from finetune.grading.checks import final_number, parsed_json
from finetune.model.architectures import text_value
from finetune.model.loading import own_stop_tokens
from finetune.runs.stored import open_run

_LONGEST_CONTEXT, _PIECE_OF_TEXT = 32768, 2048
_ROWS_TO_JUDGE_BY, _MOST_HELD_OUT = 40, 0.15
_BATCHES = {0: 4, 2000: 8, 10_000: 16}  # from this many samples
_STEPS_WANTED, _MOST_EPOCHS, _EVALUATIONS_WANTED = 200, 5, 4
_TARGETS_FOR_RANK_32, _TARGETS_FOR_ALL_WEIGHTS = 10**6, 5 * 10**7
_RATE, _RATE_FOR_LABELS, _AT_WIDTH, _AT_ALPHA = 7e-4, 2e-3, 576, 32
_ANSWERS_SCORED, _LONGEST_ANSWER = 50, 512
_OF_CHAT = [name for name in FormatSettings.model_fields if "chat" in name]


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self.take(settings)
        self.choices: list[dict[str, Any]] = []  # as in run.json
        self._epochs = 1.0  # that will be trained
        self._labels: list[str] = []

    def take(self, settings: Settings) -> None:
        """What they give is no longer open."""
        self.settings, self.given = settings, given_values(settings).keys()

    def choose(self, reason: str, flags: Mapping[str, Any], unless: Collection[str] = ()) -> None:
        """Those of the flags that the user has left open, and none if they have given one of `unless`."""
        if (left := self._open(flags)) and self.given.isdisjoint(unless):
            self.settings = changed(self.settings, left)
            self.choices.append({"flags": left, "reason": reason})

    def repeat(self, stored: Iterable[Mapping[str, Any]]) -> None:
        """A resumed run keeps its choices, whatever the hardware and the rules are now."""
        self.choices = list(map(dict, stored))
        flags = {name: value for choice in self.choices for name, value in choice["flags"].items()}
        self.settings = changed(self.settings, self._open(flags) | {"auto": True})

    def _open(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in flags.items() if name not in self.given}

    def rows(self, found: Peek) -> None:
        """Before the model's config is read."""
        if found.objective in ("dpo", "kto"):
            shape = "a chosen and a rejected answer" if found.objective == "dpo" else "an answer and a verdict"
            self.choose(f"each row has {shape}", {"objective": found.objective})
        self.choose("so that a batch counts samples", {"batching_strategy": "padding"}, unless=["packing_style"])
        size = min(_ROWS_TO_JUDGE_BY, round(found.rows * _MOST_HELD_OUT))
        if found.rows < ROWS_SEEN and size > found.rows / 20 and found.kind != "text" and self.settings.run_validation:
            self.choose("5% would be too few rows to judge by", {"holdout_size": size}, unless=["eval_dataset"])

    def prompting(self, found: Peek, config: PretrainedConfig, encoder: Encoder) -> None:
        is_chat = self.settings.asks_for_chat
        if found.kind == "pairs" and self.given.isdisjoint(_OF_CHAT) and _is_instruct(self.settings, config, encoder):
            self.choose("it is an instruct model", {"as_chat": (is_chat := True)})
        elif (found.kind == "conversations" or is_chat) and encoder.template is None:
            self.choose("the model has none, and this one needs no new tokens", {"chat_template": "plain"})
        flags = {name: value for name, value in (found.flags or {}).items() if not (is_chat and "template" in name)}
        self.choose("going by the columns' names and contents; see them with `finetune plan --show 1`", flags)
        if found.glued and not is_chat:
            parted = {
                "prompt_column": found.glued[0],
                "response_column": found.glued[1],
                "prompt_template": "{prompt}\\n",
            }
            self.choose("or the answer would follow the prompt's last word", parted, unless=["prompt_template"])
        positions = text_value(config, "max_position_embeddings") or self.settings.context_length
        if found.kind == "text" or self.settings.row_style != "padding":
            self.choose("text is cut into pieces of this", {"context_length": min(positions, _PIECE_OF_TEXT)})
        else:
            reason = "only the rows' own tokens cost anything, so none is cut needlessly"
            self.choose(reason, {"context_length": min(positions, _LONGEST_CONTEXT)})

    def steps(self, splits: Splits) -> None:
        """None of this depends on the hardware."""
        settings, samples, processes_matter = (
            self.settings,
            splits.train,
            ["batch_size_training", "gradient_accumulation_steps"],
        )
        rows = Schedule(
            samples.lengths, Batching(settings.row_style, settings.context_length, 1, False, None)
        ).rows_per_epoch
        batch = _BATCHES[max(least for least in _BATCHES if least <= len(samples))]
        size = {"global_batch_size": max(round(batch * min(rows / len(samples), 1)), 1)}
        self.choose(f"small batches suit {len(samples):,} samples, on any number of processes", size, processes_matter)
        settings = self.settings
        of_epoch = math.ceil(
            rows / (settings.global_batch_size or settings.batch_size_training * settings.gradient_accumulation_steps)
        )
        if settings.max_train_step:
            self.choose("enough for --max_train_step", {"num_epochs": settings.max_train_step})
        else:
            most = _MOST_EPOCHS if settings.objective in ("sft", "distill") else 2
            epochs = min(max(round(_STEPS_WANTED / of_epoch), 1), most)
            self.choose(f"for about {_STEPS_WANTED} updates, in at most {most} epochs", {"num_epochs": epochs})
        self.choose("the rate falls to zero", {"lr_scheduler": "linear"}, unless=["gamma"])
        self.choose("a gentle start", {"warmup_ratio": 0.05}, unless=["warmup_steps"])
        self.choose("so that one odd batch does no harm", {"gradient_clipping": True})
        steps = min(of_epoch * self.settings.num_epochs, settings.max_train_step or math.inf)
        self._epochs = steps / of_epoch
        if splits.evaluation:
            if steps < _EVALUATIONS_WANTED * of_epoch and steps >= _STEPS_WANTED / 2:
                parts = math.ceil(_EVALUATIONS_WANTED * of_epoch / steps)
                self.choose("to see the loss turn", {"eval_steps": math.ceil(of_epoch / parts)})
            best = {"final_model": "best", "early_stopping_patience": 3, "keep_checkpoints": 2}
            self.choose("in case it starts to memorise", best)

    def metric(self, splits: Splits, encoder: Encoder) -> None:
        settings = self.settings
        self._labels = labels_of(splits.train, encoder.tokenizer, settings)
        if (
            not splits.evaluation
            or settings.objective not in ("sft", "distill")
            or not splits.prompt_format.chat_template
        ):
            return
        if "generation_samples" in self.given and not settings.generation_samples:
            return
        tokens = some_references(splits.train)
        references = [answer_text(encoder.tokenizer, each) for each in tokens]

        def mostly(is_so: Callable[[str], bool]) -> bool:
            return sum(map(is_so, references)) >= 0.9 * len(references)

        if mostly(lambda text: parsed_json(text) is not None):
            self.choose("the answers are JSON", {"metric": ["json"], "generation_samples": _ANSWERS_SCORED})
        elif self._labels:
            self.choose(f"the answers are {len(self._labels)} labels", {"metric": ["accuracy", "f1"]})
        elif mostly(lambda text: final_number(text) is not None and final_number(text.split()[-1]) is not None):
            self.choose("the answers end in a number", {"metric": ["number"], "generation_samples": _ANSWERS_SCORED})
        else:
            self.choose("the answers are free text", {"metric": ["rouge"], "generation_samples": _ANSWERS_SCORED})
        longest = min(math.ceil(np.percentile(list(map(len, tokens)), 99) * 1.25) + 2, _LONGEST_ANSWER)
        self.choose("room for nearly every answer in the data", {"max_new_tokens": longest})

    def method(self, splits: Splits, config: PretrainedConfig, fits: Callable[[Settings], bool]) -> None:
        targets, settings = splits.train.target_count, self.settings
        is_open = not ("use_peft" in self.given or settings.freeze_layers or settings.freeze_LLM_only)
        if is_open and targets >= _TARGETS_FOR_ALL_WEIGHTS and fits(settings):
            self.choose(
                f"all weights fit, and {targets:,} target tokens are more than an adapter holds", {"use_peft": False}
            )
        elif is_open or settings.use_peft:
            self._adapter(targets, fits)
        self._rate(text_value(config, "hidden_size") or _AT_WIDTH)

    def _adapter(self, targets: int, fits: Callable[[Settings], bool]) -> None:
        is_plenty = targets >= _TARGETS_FOR_ALL_WEIGHTS
        self.choose("all weights would not fit" if is_plenty else "LoRA holds this much data", {"use_peft": True})
        if self.settings.peft_method == "lora" and not self.settings.from_peft_checkpoint:
            rank = 32 if targets >= _TARGETS_FOR_RANK_32 else 16
            lora = {"r": rank, "lora_alpha": _AT_ALPHA, "lora_dropout": 0.0, "target_modules": ["all-linear"]}
            self.choose(
                f"for {targets:,} target tokens", {f"lora_config.{name}": value for name, value in lora.items()}
            )
        can_quantise = (
            "quantization" not in self.given and self.settings.tensor_parallel == 1 and find_spec("bitsandbytes")
        )
        if can_quantise and not fits(self.settings):
            options = {"quantization_config.quant_type": "nf4", "quantization_config.use_double_quant": True}
            self.choose("the weights would not fit otherwise", {"quantization": "4bit", **options})

    def _rate(self, width: int) -> None:
        settings, lora = self.settings, self.settings.lora_config
        epochs, reason = min(max(round(self._epochs), 1), _MOST_EPOCHS), f"for a model of width {width:,}"
        if self._labels and settings.use_peft and settings.objective == "sft":
            rate, reason = _RATE_FOR_LABELS, f"{reason} that learns labels"
        else:
            rate, reason = _RATE / math.sqrt(epochs), reason + f" that sees each row {epochs} times" * (epochs > 1)
        rate *= math.sqrt(_AT_WIDTH / width)
        if not settings.use_peft:
            rate, reason = rate / 10, f"{reason}, with all weights trained"
        elif settings.peft_method == "lora" and not settings.from_peft_checkpoint:
            rate *= min(_AT_ALPHA / (lora.lora_alpha * (math.sqrt(lora.r) if lora.use_rslora else 1)), 2)
        if settings.objective not in ("sft", "distill"):
            rate, reason = rate / 10, f"{reason}, and a tenth of that for {settings.objective}"
        self.choose(reason, {"lr": float(f"{rate:.2g}")})


def _is_instruct(settings: Settings, config: PretrainedConfig, encoder: Encoder) -> bool:
    """Some base models have a chat template too, but do not stop where it ends a turn."""
    if (expanded(settings.model_name) / PROMPT_FORMAT_FILE).is_file():  # whose template may be a plain prompt
        saved = open_run(settings.model_name).prompt_format
        if saved and saved.chat_template:
            return saved.is_chat
    return encoder.template is not None and encoder.end_of_turn in (None, *own_stop_tokens(settings, config))
