"""The part of the schema that says what to train on."""

import codecs
import datetime
from collections.abc import Iterable, Sized
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from finetune.config.answer_settings import Function
from finetune.config.dataset_names import listed, name_of
from finetune.config.section import Bytes, JsonObject, Names, Section, Text, as_numbers


def _check_sources(value: Any) -> Any:
    if not listed(value):
        raise ValueError("it should not be empty")
    if not all(isinstance(source, Iterable | Sized) and not isinstance(source, bytes) for source in listed(value)):
        raise ValueError("it should be a name, a Dataset, a DataFrame, a list of dicts, or a list of those")
    return value


def _names(value: Any) -> str:
    return ",".join(map(name_of, listed(value)))


def _as_date(value: Any) -> str:
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("it should be a date, as in 2025-01-31") from None


def _as_codec(name: str) -> str:
    try:
        "a".encode(name)  # also refuses a codec that is not for text, such as hex
    except (LookupError, ValueError):
        raise ValueError("it should be a text encoding, such as utf-8, utf-16, cp1252 or shift_jis") from None
    return codecs.lookup(name).name.removesuffix("-sig")


Sources = Annotated[object, AfterValidator(_check_sources), PlainSerializer(_names)]
Weights = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(as_numbers)]
RowStyle = Literal["padding", "whole", "concat"]


class Recipe(Section):
    train_split: Text | None = None
    test_split: Text | None = None
    data_path: Text | None = None


class SamsumSettings(Recipe):
    """The samsum_dataset recipe"""

    train_split: Text = Field("train", description="The split to train on")
    test_split: Text = Field("validation", description="The split to evaluate on")
    data_path: Text = Field("knkarthick/samsum", description="Hub id, or the folder of a local copy")


class AlpacaSettings(Recipe):
    """The alpaca_dataset recipe"""

    train_split: Text | None = Field(None, description="Not needed: 95% of the file is trained on")
    test_split: Text | None = Field(None, description="Not needed: 5% of the file is held out")
    data_path: Text | None = Field(None, description="A JSON file with instruction, input and output")


class GrammarSettings(Recipe):
    """The grammar_dataset recipe"""

    train_split: Text | None = Field(None, description="A CSV file with input and target, to train on")
    test_split: Text | None = Field(None, description="The same, to evaluate on")
    data_path: Text | None = Field(None, description="Not needed")


class CustomSettings(Recipe):
    """The custom_dataset recipe"""

    train_split: Text = Field("train", description="The split that the function is asked for, to train on")
    test_split: Text = Field("validation", description="The same, to evaluate on")
    data_path: Text | None = Field(None, description="Handed to the function, in dataset_config")
    file: Text | None = Field(None, description="path.py or path.py:function, by default get_custom_dataset. It is run")


RECIPE_GROUPS: dict[str, type[Recipe]] = {
    "samsum_dataset": SamsumSettings,
    "alpaca_dataset": AlpacaSettings,
    "grammar_dataset": GrammarSettings,
    "custom_dataset": CustomSettings,
}


class RecipeSettings(Section):
    samsum_dataset: SamsumSettings = Field(default_factory=SamsumSettings)
    alpaca_dataset: AlpacaSettings = Field(default_factory=AlpacaSettings)
    grammar_dataset: GrammarSettings = Field(default_factory=GrammarSettings)
    custom_dataset: CustomSettings = Field(default_factory=CustomSettings)

    def recipe(self, name: str) -> Recipe:
        """A recipe's group, in which a flag that was given bare fills what was not given with the group."""
        group: Recipe = getattr(self, name)
        bare = {key: getattr(self, key) for key in Recipe.model_fields if key not in group.model_fields_set}
        return group.model_copy(update={key: value for key, value in bare.items() if value is not None})


class DataSettings(Section):
    """Data"""

    dataset: Sources = Field(
        "samsum_dataset", description="A file, folder, glob, Hub id or recipe; or several, joined by commas"
    )
    dataset_weights: Weights = Field((), description="Each source's share of an epoch. Without it: each row once")
    eval_dataset: Sources | None = Field(
        None, description="The same, for evaluation. Without it: the source's validation split, else a hold-out"
    )
    holdout_size: float | None = Field(
        None, gt=0, description="The rows of each source to hold out: a share, or from 1 their number. Without it: 5%"
    )
    formatting_func: Function | None = Field(
        None, description="path.py:function, which is run. It turns a row into one of a known format, or into None"
    )
    dataset_config: Text | None = Field(None, description="A Hub dataset's config, a subfolder or a workbook's sheet")
    train_split: Text | None = Field(None, description="The split to train on, if not train")
    test_split: Text | None = Field(None, description="The split to evaluate on, if not validation")
    data_path: Text | None = Field(None, description="The data_path of the recipe in use")
    encoding: Annotated[str, AfterValidator(_as_codec)] | None = Field(
        None, description="The encoding of text files, such as cp1254. Without it: detected for each file"
    )
    column_names: Names | None = Field(None, description="The names of the columns, for a table that has no header")
    skip_bad_rows: bool = Field(False, description="Skip and count malformed rows, instead of stopping at the first")
    cache_dir: Text | None = Field(
        None, description="Where tokens and compiled kernels are kept. Without it: ~/.cache/finetune"
    )
    cache_size: Bytes | None = Field(
        None, description="The most that cached tokens may take. The longest unused go first. Without it: 20GB"
    )

    @property
    def sources(self) -> tuple[Any, ...]:
        return listed(self.dataset)

    @property
    def eval_sources(self) -> tuple[Any, ...]:
        return listed(self.eval_dataset)

    @model_validator(mode="after")
    def _refuse_odd_numbers(self) -> Self:
        if self.holdout_size and self.holdout_size > 1 and self.holdout_size % 1:
            raise ValueError(f"--holdout_size {self.holdout_size} is neither a share nor a number of rows. Give one.")
        if self.dataset_weights and len(self.dataset_weights) != len(self.sources):
            raise ValueError(
                f"--dataset_weights has {len(self.dataset_weights)} and --dataset {len(self.sources)}. "
                "Give one weight for each source."
            )
        return self


class FormatSettings(Section):
    """What is learned from a row"""

    prompt_column: Text | None = Field(None, description="The column to prompt with, if its name is not recognised")
    response_column: Text | None = Field(None, description="The column to learn. Of a pair, the chosen answer")
    rejected_column: Text | None = Field(None, description="The column of a pair's rejected answer")
    label_column: Text | None = Field(None, description="For kto: the column that says whether the answer is good")
    prompt_template: Text | None = Field(None, description="The prompt, with {column} where a row's text goes")
    messages_column: Text | None = Field(None, description="A column of conversations")
    text_column: Text | None = Field(None, description="A column of raw text, all of which is learned")
    ignore_columns: Names | None = Field(
        None, description="Columns, or keys of messages, that say nothing about what to learn, whatever their names"
    )
    as_chat: bool = Field(False, description="Put prompt and response into the chat template, for an instruct model")
    chat_template: Text | None = Field(
        None, description="plain, chatml, a Jinja file or its text, or a model that has one. Implies --as_chat"
    )
    chat_template_kwargs: JsonObject | None = Field(
        None, description='Arguments for the chat template, as in {"enable_thinking": false}. Implies --as_chat'
    )
    template_date: Annotated[str, BeforeValidator(_as_date)] | None = Field(
        None, description="What a chat template takes for today. Without it: the day on which the run began"
    )
    parse_special_tokens: bool = Field(False, description="Read a special token's spelling in the data as that token")
    split_images: bool = Field(True, description="false gives SmolVLM each image as one tile, in a tenth of the tokens")
    long_rows: Literal["shorten", "skip", "refuse"] = Field(
        "shorten", description="What to do with a row that exceeds context_length. Raw text is always split"
    )

    @property
    def asks_for_chat(self) -> bool:
        return bool(self.as_chat or self.chat_template or self.chat_template_kwargs not in (None, "{}"))

    @model_validator(mode="after")
    def _refuse_two_formats(self) -> Self:
        pair = next(
            (name for name in ("prompt_column", "response_column", "prompt_template") if getattr(self, name)), ""
        )
        given = [name for name in (pair, "messages_column", "text_column") if name and getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"--{given[0]} and --{given[1]} describe different kinds of row. Give one of them.")
        return self


class BatchingSettings(Section):
    """Rows of a batch"""

    context_length: int = Field(4096, ge=2, description="Tokens in a packed row, and in the longest sample")
    batching_strategy: Literal["packing", "padding"] = Field(
        "packing", description="A row is a pack of samples, or one sample"
    )
    packing_style: Literal["whole", "concat"] = Field(
        "whole", description="Keep samples intact, or cut one token stream into rows"
    )
    drop_last: bool = Field(False, description="Drop an incomplete last step, and the last row of a concat stream")

    @property
    def row_style(self) -> RowStyle:
        return "padding" if self.batching_strategy == "padding" else self.packing_style
