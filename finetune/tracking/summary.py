"""A finished run's results, as the command prints them."""

import textwrap
from collections.abc import Mapping
from typing import Any

from finetune.tracking.console import counted, printable

_ANSWERS_SHOWN = 4
_LABEL_WIDTH = 12


def summary_text(results: Mapping[str, Any]) -> str:
    lines = []
    for answer in results.get("answers", [])[:_ANSWERS_SHOWN]:
        lines += [
            _field(label, answer[label]) for label in ("prompt", "reference", "before", "after") if label in answer
        ] + [""]
    speed = f"{results['tokens_per_second']:,.0f} tokens/s"
    if "model_tflops" in results:
        speed += f", {results['model_tflops']:.3g} TFLOP/s per process"
    early = " (stopped early)" * results["stopped_early"]
    lines.append(_field("trained", f"{counted(results['steps'], 'step')}{early} at {speed}"))
    if results["final_step"] != results["steps"]:
        lines.append(_field("final model", f"step {results['final_step']:,}, chosen by its evaluation loss"))
    for key, label, digits in (("eval_loss", "eval loss", 4), ("rougeL", "ROUGE-L", 1)):
        if key in results:
            values = [f"{scores[key]:.{digits}f}" for scores in (results["before"], results) if key in scores]
            lines.append(_field(label, " -> ".join(values)))
    lines.append(f"{'output':<{_LABEL_WIDTH}}{printable(results['output_dir'])}")
    return "\n".join(lines)


def _field(label: str, text: str) -> str:
    lines = [part for line in printable(text).splitlines() for part in textwrap.wrap(line, 100)]
    if len(lines) > 12:
        lines[8:-3] = ["[...]"]
    return f"{label:<{_LABEL_WIDTH}}" + f"\n{' ' * _LABEL_WIDTH}".join(lines or ["(nothing)"])
