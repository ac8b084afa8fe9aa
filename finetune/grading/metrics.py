"""The scores that `--metric` names. The built-in ones go from 0 to 100."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from finetune.config.answer_settings import BUILT_IN_METRICS
from finetune.config.dataset_names import split_function
from finetune.config.training_settings import EvaluationSettings
from finetune.errors import InputError
from finetune.grading.checks import has_number_of, misreading, parsed_json
from finetune.grading.functions import Answered, load_functions
from finetune.grading.labels import as_label, class_scores
from finetune.grading.rouge import rouge

log = logging.getLogger(__name__)

_GIVEN_COLUMNS = ("answer", "references", "predictions")
_RESERVED = re.compile(
    r"(eval|avg)_.*|steps?|before|base|answers|samples|generated|data|time|history|difference|metrics"
    r"|accuracy|f1|exact_match|rouge[12L]?|chrf|json(_valid|_fields)?|number|classes|confusion|answer_length"
)


class AnswerScores(NamedTuple):
    each: dict[str, list[float]]  # NaN where a score does not apply
    overall: dict[str, Any]  # those that are no mean over the answers

    def summary(self) -> dict[str, Any]:
        known = {name: [value for value in own if not math.isnan(value)] for name, own in self.each.items()}
        return {name: math.fsum(own) / len(own) for name, own in known.items() if own} | self.overall


def _word_f1(answer: str, reference: str) -> float:
    said, wanted = (Counter(re.findall(r"\w+", text.casefold())) for text in (answer, reference))
    return 2 * (said & wanted).total() / (said.total() + wanted.total()) if said or wanted else 1.0


def _of_json(answer: str, reference: str) -> dict[str, float | None]:
    said, wanted = parsed_json(answer), parsed_json(reference)
    scores: dict[str, float | None] = {"json_valid": said is not None, "json": None, "json_fields": None}
    if wanted is not None:
        scores["json"] = said == wanted
    if wanted and isinstance(wanted, dict):
        fields = said if isinstance(said, dict) else {}
        scores["json_fields"] = sum(key in fields and fields[key] == wanted[key] for key in wanted) / len(
            wanted | fields
        )
    return scores


_OF_ONE_ANSWER: dict[str, Callable[[str, str], dict[str, Any]]] = {
    "rouge": rouge,
    "exact_match": lambda answer, reference: {"exact_match": answer == reference},
    "accuracy": lambda answer, reference: {"accuracy": as_label(answer) == as_label(reference)},
    "f1": lambda answer, reference: {"f1": _word_f1(answer, reference)},
    "number": lambda answer, reference: {"number": has_number_of(answer, reference)},
    "json": _of_json,
}


class Metrics:
    def __init__(self, settings: EvaluationSettings) -> None:
        given = settings.metric or ()
        own = [each for each in given if each not in BUILT_IN_METRICS]
        self.functions = load_functions(own, "metric", BUILT_IN_METRICS, _OF_ONE_ANSWER.__getitem__)
        best = settings.best_metric and split_function(settings.best_metric, settings.best_metric)[1]
        for function in (each for each in self.functions if _RESERVED.fullmatch(each.name)):
            best = f"own_{best}" if best == function.name else best
            function.name = f"own_{function.name}"
        self._names = [each for each in (*given, best) if each in BUILT_IN_METRICS]
        if best and best not in (*BUILT_IN_METRICS, *(each.name for each in self.functions)):
            raise InputError(
                f"--best_metric {best} is no metric of this run. Give the name of a function in --metric, or one of: "
                f"{', '.join(BUILT_IN_METRICS)}. For the loss, give --final_model best."
            )
        self.best_key = "rougeL" if best == "rouge" else best
        self._checks_numbers = "number" in self._names

    def __call__(self, answered: Sequence[Answered], labels: Sequence[str], usual: Sequence[str]) -> AnswerScores:
        """Each has its reference as `answer`. The `usual` metrics are given unasked."""
        scores = AnswerScores({}, {})
        if not answered:
            return scores
        answers, references = [each.text for each in answered], [each.columns["answer"] for each in answered]
        names = dict.fromkeys([*usual, *self._names, *["accuracy"] * bool(labels)])
        if self._checks_numbers and (fault := next(filter(None, map(misreading, references)), None)):
            log.warning(f"The metric {fault}")
            self._checks_numbers = False
        if labels:
            names.pop("f1", None)
            scores.overall.update(class_scores(answers, references, labels))
        if names.pop("chrf", False) is None:
            from sacrebleu.metrics.chrf import CHRF  # slow to import

            scores.overall["chrf"] = CHRF().corpus_score(answers, [references]).score
        for found in (list(map(_OF_ONE_ANSWER[name], answers, references)) for name in names):
            scores.each.update({key: [_percent(each[key]) for each in found] for key in found[0]})
        rows = [
            each._replace(columns={"references": each.columns["answer"], "predictions": each.text, **each.columns})
            for each in answered
        ]
        for function in self.functions:
            values = [grade.value for grade in function(rows, _GIVEN_COLUMNS, None)]
            if function.scores_each:
                scores.each[function.name] = [math.nan if value is None else value for value in values]
            else:
                scores.overall[function.name] = values[0]
        if self.functions:
            scores.overall["metrics"] = [each.name for each in self.functions]
        return scores


def _percent(share: float | None) -> float:
    return math.nan if share is None else 100.0 * share
