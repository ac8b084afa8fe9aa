"""Answers that come from a small set of labels: finding that set, and the scores of each class."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

OTHER = "(other)"
_MOST_LABELS, _ROWS_FOR_EACH, _LONGEST_LABEL = 100, 3, 60


def as_label(text: str) -> str:
    """Case and a final full stop do not make an answer wrong."""
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()


def labels_among(references: Sequence[str]) -> list[str]:
    """Empty unless they are short, and repeat."""
    labels = sorted({as_label(each): each for each in reversed(references)}.values())
    is_small_set = 2 <= len(labels) <= min(_MOST_LABELS, len(references) // _ROWS_FOR_EACH)
    return (
        labels if is_small_set and all(0 < len(each) <= _LONGEST_LABEL and "\n" not in each for each in labels) else []
    )


def class_scores(answers: Sequence[str], references: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
    """From 0 to 100. `f1` is the mean over the classes that occur, as a reference or as an answer."""
    names = {as_label(each): each for each in (*references, *labels)}
    pairs = Counter(
        (names[as_label(reference)], names.get(as_label(answer), OTHER))
        for answer, reference in zip(answers, references, strict=True)
    )
    occurring = sorted({name for pair in pairs for name in pair} - {OTHER})
    classes = {}
    for name in occurring:
        right, (rows, answered) = (
            pairs[name, name],
            (sum(n for pair, n in pairs.items() if pair[at] == name) for at in (0, 1)),
        )
        shares = {
            "precision": right / max(answered, 1),
            "recall": right / max(rows, 1),
            "f1": 2 * right / (rows + answered),
        }
        classes[name] = {key: 100 * share for key, share in shares.items()} | {"rows": rows}
    confusion = {name: {other: pairs[name, other] for other in (*occurring, OTHER)} for name in occurring}
    return {"f1": fmean(each["f1"] for each in classes.values()), "classes": classes, "confusion": confusion}
