"""The built-in checks of one generated text. They only read it: nothing that a model wrote is ever run."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from finetune.errors import InputError, first_line

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash after a word or a number is a hyphen or a subtraction.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212]\$?)?(?P<value>(?:{_DIGITS})(?:[eE][-+]?\d+)?)(?:/(?P<divisor>\d+))?"
)
_ANY_SPELLING = re.compile(r"[-\u2212(]?\d+([.,'\u2019\s]\d+)*[-)]?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{(\d+)\}")
# What makes a number a part of a formula.
_BEFORE, _AFTER = re.compile(r"(\\sqrt|\^|\})\{-?\Z|(\\sqrt|\^)\Z"), re.compile(r"\\(pi|sqrt)|\}\{")


def final_number(text: str) -> float | None:
    """Such as `-3`, `1,200.50` or `3/4`, also as LaTeX writes it. A root or a power is none."""
    text = _FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("^\\circ", "")
    *_, last = None, *_NUMBER.finditer(text)
    if last is None or not (divisor := float(last["divisor"] or 1)):
        return None
    if _BEFORE.search(text, max(last.start() - 8, 0), last.start()) or _AFTER.match(text, last.end()):
        return None
    return float(last["value"].replace(",", "")) / divisor * (-1 if last["sign"] else 1)


def misreading(answer: str) -> str | None:
    """What to say of a number of which `final_number` would read only a part, such as `1234,5`, `12 000` or `(12)`."""
    if _NUMBER.fullmatch(answer) or not _ANY_SPELLING.fullmatch(answer):
        return None
    return f"number reads the answer {answer!r} as {final_number(answer):g}. Write all the answers as in -1234.5."


def has_number_of(text: str, reference: str) -> bool | None:
    """None if the reference has no number."""
    if (wanted := final_number(reference)) is None:
        return None
    found = final_number(text)
    return found is not None and math.isclose(found, wanted, rel_tol=1e-14)


def parsed_json(text: str) -> Any:
    """The object or array that is the whole text, or None. A bare number would be too easy an answer."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def json_check(schema: str | None) -> Callable[[str], bool]:
    if schema is None:
        return lambda text: parsed_json(text) is not None
    import jsonschema  # slow to import
    import referencing

    kind = jsonschema.validators.validator_for(rules := json.loads(schema))
    try:
        kind.check_schema(rules)
    except jsonschema.SchemaError as error:
        raise InputError(f"--reward_schema is not a JSON Schema: {first_line(error)}. Correct it.") from error
    validator = kind(rules, registry=referencing.Registry())  # the default one would fetch what a $ref names
    return lambda text: (value := parsed_json(text)) is not None and validator.is_valid(value)


def nearness(length: int, wanted: int) -> float:
    """1 at the wanted length. It never reaches 0, so that completions which are all far off still differ."""
    return wanted / (wanted + abs(length - wanted))
