"""What all settings share: values are converted by their declared type."""

import datetime
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip(" '\"") for name in value.strip("[]() ").split(",") if name.strip()]
    return value


def as_numbers(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else split_commas(value)


def as_json_object(value: Any) -> str:
    """Kept as text, so that it is stored, compared and printed as a flag like any other."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(given := json.loads(value) if isinstance(value, str) else value, Mapping):
            in_order = dict(sorted(given.items()))
            return json.dumps(in_order, ensure_ascii=False, allow_nan=False, default=datetime.date.isoformat)
    raise ValueError("""it should be a JSON object, as in '{"name": false}'""")


def _at_least_a_megabyte(size: ByteSize) -> ByteSize:
    if size < 10**6:
        raise ValueError("it needs a unit, as in 80GB")
    return size


Bytes = Annotated[ByteSize, AfterValidator(_at_least_a_megabyte)]
JsonObject = Annotated[str, BeforeValidator(as_json_object)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(split_commas), Field(min_length=1)]


class Section(BaseModel):
    """Related settings. A subclass's docstring is its heading in the help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    verbatim: ClassVar[tuple[str, ...]] = ()  # the settings in which "None" is a word

    @field_validator("*", mode="before")
    @classmethod
    def _convert_by_declared_type(cls, value: Any, info: ValidationInfo) -> Any:
        declared = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, bool) and declared in (int, float):
            raise ValueError("it should be a number")
        if not isinstance(value, str):
            return value
        nothing = ("",) if info.field_name in cls.verbatim else ("", "~", "null", "none", "None")
        if type(None) in get_args(declared) and value in nothing:
            return None
        if get_origin(declared) is Literal:
            return next((choice for choice in get_args(declared) if choice.lower() == value.lower()), value)
        return value
