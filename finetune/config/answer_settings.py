"""The part of the schema that says how answers are sampled, and how they are rewarded."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from finetune.config.dataset_names import exists, expanded
from finetune.config.section import Section, Text, as_json_object, as_numbers, split_commas

BUILT_IN_REWARDS = ("exact_match", "number", "regex", "json", "rouge", "length")
BUILT_IN_METRICS = ("accuracy", "f1", "exact_match", "rouge", "chrf", "json", "number")


def function_name(function: Any) -> str:
    """Also of a `functools.partial`, and of an object that can be called."""
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def as_functions(value: Any) -> tuple[Any, ...]:
    given = split_commas(value) if isinstance(value, str | list | tuple) else [value]
    return tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in given)


def _check_functions(functions: tuple[Any, ...]) -> tuple[Any, ...]:
    if not functions or not all(callable(each) or isinstance(each, str) for each in functions):
        raise ValueError("it should be names, path.py:function or functions")
    return functions


def _spelled(functions: tuple[Any, ...]) -> list[str]:
    return [each if isinstance(each, str) else f"<{function_name(each)}>" for each in functions]


def _as_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


def _as_schema(value: Any) -> str:
    """A file's content takes the place of its name, so that the run keeps it."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        if not (exists(value) and expanded(value).is_file()):
            raise ValueError("it is neither a file nor a JSON object")
        value = expanded(value).read_text(encoding="utf-8-sig")
    return as_json_object(value)


Functions = Annotated[
    tuple[Any, ...], BeforeValidator(as_functions), AfterValidator(_check_functions), PlainSerializer(_spelled)
]


def _check_function(function: Any) -> Any:
    return _check_functions((os.fspath(function) if isinstance(function, os.PathLike) else function,))[0]


Function = Annotated[object, AfterValidator(_check_function), PlainSerializer(lambda own: _spelled((own,))[0])]


class SamplingSettings(Section):
    """Sampling: of rollouts in train, and of answers in generate and evaluate"""

    temperature: float | None = Field(
        None, ge=0, description="0 is greedy. Without it: 1 in rollouts and with top_p or top_k, and otherwise 0"
    )
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens that add up to this probability")
    top_k: int = Field(0, ge=0, description="Keep this many of the likeliest tokens; 0 keeps all")
    repetition_penalty: float = Field(1.0, gt=0, description="Above 1, tokens that have occurred become less likely")


class RewardSettings(Section):
    """Rewards, with --objective grpo"""

    verbatim = ("reward_pattern",)

    reward: Functions | None = Field(
        None, description=f"One or more of {', '.join(BUILT_IN_REWARDS)} and path.py:function, which is run"
    )
    reward_weights: Annotated[tuple[float, ...], BeforeValidator(as_numbers)] = Field(
        (), description="What each reward is multiplied by before they are added. Without it: 1"
    )
    reward_pattern: Annotated[Text, AfterValidator(_as_pattern)] | None = Field(
        None, description="For regex: the regular expression that a completion should contain"
    )
    reward_schema: Annotated[str, BeforeValidator(_as_schema)] | None = Field(
        None, description="For json: a JSON Schema that a completion should satisfy, or its file"
    )
    reward_length: int | None = Field(None, ge=1, description="For length: the tokens that a completion should have")
    num_generations: int = Field(8, ge=2, description="Completions that are sampled for each prompt, and compared")

    @model_validator(mode="after")
    def _refuse_incomplete_rewards(self) -> Self:
        rewards = self.reward or ()
        if rewards and self.reward_weights and len(self.reward_weights) != len(rewards):
            raise ValueError(
                f"--reward_weights has {len(self.reward_weights)} and --reward {len(rewards)}. "
                "Give one weight for each reward."
            )
        for reward, flag in {"regex": "reward_pattern", "length": "reward_length"}.items():
            if reward in rewards and getattr(self, flag) is None:
                raise ValueError(f"--reward {reward} needs --{flag}. Give that too.")
        return self
