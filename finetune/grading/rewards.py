"""The rewards that `--reward` names, and their weighted sum."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from finetune.config.answer_settings import BUILT_IN_REWARDS, RewardSettings
from finetune.grading.checks import has_number_of, json_check, nearness
from finetune.grading.functions import Answered, load_functions
from finetune.grading.rouge import rouge


class Reward(NamedTuple):
    total: float | None  # None if no function applies
    figures: dict[str, float]  # each function's value before its weight, and what the functions logged
    extras: dict[str, Any]


class Rewards:
    def __init__(self, settings: RewardSettings) -> None:
        self.functions = load_functions(settings.reward or (), "reward", BUILT_IN_REWARDS, partial(_built_in, settings))
        self._weights = settings.reward_weights or (1.0,) * len(self.functions)

    def __call__(self, answered: Sequence[Answered], columns: Collection[str], state: Any) -> list[Reward]:
        rewards = []
        for grades in zip(*(function(answered, columns, state) for function in self.functions), strict=True):
            terms, figures, extras = list[float](), dict[str, float](), dict[str, Any]()
            for function, weight, (value, own_extras, logged) in zip(
                self.functions, self._weights, grades, strict=True
            ):
                figures |= {f"logged/{name}": each for name, each in logged.items()}
                extras |= own_extras
                if value is not None:
                    terms.append(weight * value)
                    figures[f"rewards/{function.name}"] = value
            rewards.append(Reward(sum(terms) if terms else None, figures, extras))
        return rewards


def _built_in(settings: RewardSettings, name: str) -> Callable[..., list[Any]]:
    if name == "length":
        return lambda completion_ids: [nearness(len(each), settings.reward_length or 1) for each in completion_ids]
    if name in ("regex", "json"):
        check = (
            re.compile(str(settings.reward_pattern), re.DOTALL).search
            if name == "regex"
            else json_check(settings.reward_schema)
        )
        return lambda completions: [bool(check(_text(each))) for each in completions]
    compare = _COMPARISONS[name]
    return lambda completions, answer: list(map(partial(_best_match, compare), completions, answer))


def _is_exactly(text: str, cell: Any) -> bool:
    """A float has lost its spelling: it may have been 1.50, or 42 in a column with gaps."""
    if isinstance(cell, float) and re.fullmatch(r"-?\d+(\.\d+)?", text):
        return float(text) == cell
    return text == cell_text(cell)


_COMPARISONS: dict[str, Callable[[str, Any], float | None]] = {
    "exact_match": _is_exactly,
    "number": lambda text, cell: has_number_of(text, cell_text(cell)),
    "rouge": lambda text, cell: rouge(text, cell_text(cell), ("rougeL",))["rougeL"],
}


def _best_match(compare: Callable[[str, Any], float | None], completion: Any, answer: Any) -> float | None:
    """A list holds several right answers."""
    references = filter(cell_text, answer if isinstance(answer, list) else [answer])
    scores = (compare(_text(completion), reference) for reference in references)
    return max((score for score in scores if score is not None), default=None)


def cell_text(cell: Any) -> str:
    return "" if cell is None else cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[0]["content"]).strip()
