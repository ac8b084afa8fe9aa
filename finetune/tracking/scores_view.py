"""The result of `finetune evaluate`, as a table."""

from collections.abc import Mapping
from typing import Any

from finetune.tracking.console import counted, printable

SCORES = {  # the label and the digits
    "eval_loss": ("Loss", 4),
    "eval_perplexity": ("Perplexity", 2),
    "rouge1": ("ROUGE-1", 1),
    "rouge2": ("ROUGE-2", 1),
    "rougeL": ("ROUGE-L", 1),
    "exact_match": ("Exact match", 1),
}
_FEWEST_SAMPLES = 10  # resampling fewer gives an interval that is far too narrow


def interval_text(change: Mapping[str, float], digits: int) -> str:
    if change["samples"] < _FEWEST_SAMPLES:
        return "too few samples for an interval"
    return f"{change['low']:+.{digits}f} to {change['high']:+.{digits}f}" + ", so it may be chance" * (
        change["low"] <= 0 <= change["high"]
    )


def scores_text(results: Mapping[str, Any]) -> str:
    base = results.get("base")
    lines = [f"{'':<12}{'base':>10}{'tuned':>10}   change (95% interval)"] if base else []
    for key, (label, digits) in SCORES.items():
        if key in results:
            line = f"{label:<12}" + "".join(f"{scores[key]:>10.{digits}f}" for scores in (base, results) if scores)
            if change := results.get("difference", {}).get(key):
                line += f"   {change['value']:+.{digits}f} ({interval_text(change, digits)})"
            lines.append(line)
    answered = f"{results['generated']:,} answered" if results["generated"] else "--generation_samples N adds ROUGE"
    lines.append(
        f"\n{counted(results['samples'], 'sample')}; {answered}. Each is in {printable(results['predictions'])}"
    )
    return "\n".join(lines)
