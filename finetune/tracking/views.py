"""Plans, scores and results as the commands print them."""

import logging
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from finetune.config.flags import as_flags
from finetune.tracking.console import counted, printable

log = logging.getLogger(__name__)


SCORES = {  # the label and the digits
    "eval_loss": ("Loss", 4),
    "eval_perplexity": ("Perplexity", 2),
    "eval_reward_accuracy": ("Reward accuracy", 3),
    "eval_reward_margin": ("Reward margin", 3),
    "eval_reward": ("Reward", 3),
    "eval_completion_length": ("Completion tokens", 1),
    "eval_truncated_share": ("Share cut off", 2),
    "answer_length": ("Answer tokens", 1),
    "accuracy": ("Accuracy", 1),
    "f1": ("F1", 1),
    "chrf": ("chrF", 1),
    "json_valid": ("Valid JSON", 1),
    "json_fields": ("JSON fields", 1),
    "json": ("Same JSON", 1),
    "number": ("Same number", 1),
    "rouge1": ("ROUGE-1", 1),
    "rouge2": ("ROUGE-2", 1),
    "rougeL": ("ROUGE-L", 1),
    "exact_match": ("Exact match", 1),
}
_IN_THE_SUMMARY = {"eval_loss": "eval loss", "eval_reward_accuracy": "accuracy", "eval_reward_margin": "margin"}
_IN_THE_SUMMARY |= {"eval_reward": "reward", "eval_completion_length": "length"}
_IN_THE_SUMMARY |= {"answer_length": "length", "rougeL": "ROUGE-L", "accuracy": "accuracy", "f1": "F1", "chrf": "chrF"}
_IN_THE_SUMMARY |= {"json_valid": "valid JSON", "json_fields": "JSON fields", "json": "same JSON", "number": "number"}
_MOST_CLASSES_IN_A_MATRIX = 20
_FEWEST_SAMPLES = 10  # resampling fewer gives an interval that is far too narrow


_ANSWERS_SHOWN = 4
_LABEL_WIDTH = 12


Plan = Mapping[str, Any]

_PLACES_IN_SHORT, _PLACES_IN_FULL = 5, 20
_BAR_WIDTH = 40
_LONGEST_STRETCH = 3000
_MANY_REPEATS = 4
_NEARLY_ALWAYS, _FEWEST_PAIRS = 0.9, 5


class _Line(NamedTuple):
    text: str
    is_warning: bool = False


def log_plan(plan: Plan) -> None:
    _log(_lines(plan, _PLACES_IN_SHORT))


def log_sizes(sizes: Plan) -> None:
    _log(_size_lines(sizes))


def log_source(source: Plan) -> None:
    _log(source_lines(source, _PLACES_IN_SHORT))


def _log(lines: Iterator[_Line]) -> None:
    for text, is_warning in lines:
        log.log(logging.WARNING if is_warning else logging.INFO, text)


def plan_text(plan: Plan) -> Text:
    lines = [
        Text.assemble((("warning: " if is_warning else ""), "yellow"), printable(text))
        for text, is_warning in (
            *_lines(plan, _PLACES_IN_FULL),
            *_token_lines(plan),
            *_size_lines(plan),
            *_longest_lines(plan),
        )
    ]
    lines += [Text(), *map(Text, _histogram(plan["lengths"]))]
    for example in plan.get("examples", ()):
        for number, stretches in enumerate(example["samples"], 1):
            which = f", sample {number} of {len(example['samples'])}" if len(example["samples"]) > 1 else ""
            which = f", {example['sides'][number - 1]}" if "sides" in example else which
            what = "the prompt" if "reward_trial" in plan else "loss on [[this]]"
            heading = f"--- {printable(example['place'])}{which}: {what} ---"
            stretches = stretches[:1] if "reward_trial" in plan else stretches
            lines += [Text(), Text(heading, "bold"), Text().join(map(_marked, stretches))]
    if "examples" not in plan:
        lines += [Text(), Text("Add --show 3 to see three rows as the model will.")]
    return Text("\n").join(lines)


def _lines(plan: Plan, places: int) -> Iterator[_Line]:
    yield from map(_Line, choice_lines(plan.get("auto", ())))
    for source in plan["sources"]:
        yield from source_lines(source, places)
    are_prompts = "reward_trial" in plan
    yield from _schedule_lines("Training", plan, are_prompts)
    if "preferences" in plan:
        yield from _preference_lines(plan["preferences"])
    if plan["evaluation"]:
        yield from _schedule_lines("Evaluation", plan["evaluation"], are_prompts)
    elif plan["run_validation"]:
        yield _Line("There is one usable row, so none is held out and nothing is evaluated.", True)
    repetitions = {
        "duplicates": "Training data: {} duplicating an earlier one, word for word",
        "eval_overlap": "Evaluation data: {} whose prompt is in training too, which flatters the scores",
    }
    for key, finding in repetitions.items():
        if count := plan[key]["samples"]:
            yield _Line(finding.format(counted(count, "sample")) + _listed(plan[key]["places"], count, places), True)
    size = counted(
        plan["rows_per_step"],
        "pack" if plan["packs"] else "pair" if "pairs" in plan.get("preferences", ()) else "sample",
    )
    if "reward_trial" in plan:
        yield from _trial_lines(plan["reward_trial"])
        size = f"{counted(plan['rows_per_step'], 'prompt')}, with {plan['num_generations']} completions of each"
    yield _Line(
        f"{counted(plan['steps'], 'step')}, {plan['steps_per_epoch']:,} to an epoch. A step takes up to {size}."
    )


def source_lines(source: Plan, places: int = _PLACES_IN_FULL) -> Iterator[_Line]:
    name = source["source"]
    counts = {"rows_used": "used", "rows_skipped": "skipped", "rows_truncated": "shortened"}
    line = f"{name}: {counted(source['rows_read'], 'row')} read as {' and '.join(source['formats'])}, "
    line += ", ".join(f"{source[key]:,} {verb}" for key, verb in counts.items())
    if source["unused_columns"]:
        line += f". Columns not used: {', '.join(source['unused_columns'])}"
    if source.get("encodings"):  # which runs of earlier releases lack
        line += f". Encoding: {', '.join(source['encodings'])}"
    yield _Line(line + ".")
    for remark in source["remarks"][:places]:
        yield _Line(remark, True)
    if len(source["remarks"]) > places:
        yield _Line(f"{name}: {len(source['remarks']) - places:,} more such remarks. `plan --json` lists them.", True)
    for kind, verb in {"skipped": "skipped, ", "shortened": "", "noted": ""}.items():
        for reason, found in list(source[kind].items())[: 4 * places]:
            listed = _listed(found["places"], found["rows"], places)
            yield _Line(f"{name}: {counted(found['rows'], 'row')} {verb}{reason}{listed}", "split into" not in reason)
    if held_out := source["samples_held_out"]:
        unit = "row" if held_out == source["rows_held_out"] else "sample"
        yield _Line(
            f"Holding out {held_out:,} of its {counted(held_out + source['samples'], unit)} for evaluation. "
            "To train on all, give --eval_dataset or --run_validation false."
        )
    if source["repeats"] != 1:
        line = f"{name}: for its weight, an epoch holds each row {source['repeats']:.3g} times on average."
        yield _Line(line, source["repeats"] > _MANY_REPEATS)


def _schedule_lines(name: str, figures: Plan, are_prompts: bool) -> Iterator[_Line]:
    line = f"{name} data: {counted(figures['samples'], 'sample')}, {figures['tokens']:,} tokens, "
    line += f"{figures['target_tokens']:,} with loss"
    if are_prompts:
        line = (
            f"{name} data: {counted(figures['samples'], 'prompt')}, {figures['tokens'] - figures['samples']:,} tokens"
        )
    if figures["packs"]:
        line += f", in {counted(figures['packs'], 'pack')} ({figures['packing_efficiency']:.1%} full)"
    if figures["cuts"]:
        line += f" with {counted(figures['cuts'], 'cut')} through a sample"
    yield _Line(line + ".")
    if figures["tokens_dropped"]:
        yield _Line(f"--drop_last leaves out {figures['tokens_dropped']:,} of these tokens.", True)


def _trial_lines(trial: list[Plan]) -> Iterator[_Line]:
    for name in trial[0]["rewards"]:
        of_answers, of_others = ([each for each in trial if each["is_answer"] == kind] for kind in (True, False))
        own, others = (", ".join(_reward(each["rewards"][name]) for each in some) for some in (of_answers, of_others))
        line = f"Tried on the first rows, {name} gives {others} to {of_others[0]['completion']!r}"
        line += f", and {own} to their own answers." if own else "."
        is_silent = all(each["rewards"][name] is None for each in trial)
        yield _Line(line + " It applies to none of them." * is_silent, is_silent)


def _reward(value: float | None) -> str:
    return "None" if value is None else f"{value:.3g}"


def _preference_lines(found: Plan) -> Iterator[_Line]:
    if "pairs" not in found:
        line = f"{found['good_rows']:,} answers are good, and {found['bad_rows']:,} are bad."
        is_one_sided = not (found["good_rows"] and found["bad_rows"])
        yield _Line(line + " KTO needs both kinds." * is_one_sided, is_one_sided)
        return
    line = f"Chosen answers have {found['chosen_tokens']:,.0f} tokens on average, and rejected ones "
    line += f"{found['rejected_tokens']:,.0f}. The chosen one is longer in {found['chosen_longer']:.0%} of the pairs"
    is_biased = found["chosen_longer"] >= _NEARLY_ALWAYS and found["pairs"] >= _FEWEST_PAIRS
    advice = ", so the model may only learn to write more. Even the lengths out, or use --objective simpo"
    yield _Line(line + advice * is_biased + ".", is_biased)


def _token_lines(plan: Plan) -> Iterator[_Line]:
    if plan["untrained_tokens"] is None:
        yield _Line("The weights are not downloaded yet, so only train can check for chat tokens that are untrained.")
    elif tokens := plan["untrained_tokens"]:
        yield _Line(f"The model was never trained on {', '.join(tokens)}. This run has to teach it those tokens.", True)


def _size_lines(plan: Plan) -> Iterator[_Line]:
    memory, execution = plan["memory"], plan["execution"]
    if (saving := execution["shared_prefix_saving"]) >= 0.005:
        yield _Line(f"Shared prefixes are computed once, which saves {saving:.0%} of the tokens.")
    budget, recomputed = execution["micro_batch_tokens"], execution["checkpointed_layers"]
    line = f"Up to {budget:,} tokens go" if budget > 1 else "One sample goes"
    line += f" through the model at once, with {recomputed or 'none'} of its {execution['layers']} layers recomputed"
    yield _Line(line + (", compiled" if execution["compile"] else "") + ".")
    if (ranks := execution["context_parallel"]) > 1:
        yield _Line(f"{ranks} processes split each row, and each of them takes that many of its tokens.")
    if execution["sequence_tiling"]:
        yield _Line("A longer row goes through each layer in tiles of that size.")
    if (active := execution["active_parameters"]) < (total := execution["parameters"]):
        yield _Line(f"Memory holds all {total:,} weights. With the experts that it chooses, a token meets {active:,}.")
    offloaded = {"offload_embeddings": "the embedding and the head", "offload_activations": "recomputed layers' inputs"}
    if on_host := [what for key, what in offloaded.items() if execution[key]]:
        size = f", which take {_gib(memory['host_bytes'])} for each process" if memory["host_bytes"] else ""
        yield _Line(f"Host memory holds {', and '.join(on_host)}{size}.")
    if "generation cache" in memory["parts"]:
        whole = " FSDP has room to keep the weights gathered meanwhile." * execution["samples_gathered"]
        yield _Line(f"Sampling holds up to {execution['cached_tokens']:,} tokens in its cache at once.{whole}")
    if execution["reduces_once"]:
        yield _Line("FSDP has room to reduce the gradients once a step.")
    parts = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in memory["parts"].items())
    processes, peak, available = memory["world_size"], _gib(plan["peak_memory_bytes"]), _gib(memory["available_bytes"])
    kind = "shards" if execution["sharded"] else "whole copies"
    line = f"Estimated memory to train {execution['trained_parameters']:,} weights on {memory['device']}"
    line += (f", for each of {processes} {kind}" if processes > 1 else "") + f": {peak} of {available} ({parts})."
    yield _Line(line)
    if not memory["fits"]:
        remedy = "The leanest settings would not be enough. Take a smaller model or --context_length, or more memory."
        if memory["would_fit"]:
            remedy = f"It would fit with: {'; or '.join(_remedy(way, processes) for way in memory['would_fit'])}."
        yield _Line(f"The job is unlikely to fit: it needs {peak} and a margin, and has {available}. {remedy}", True)


def _longest_lines(plan: Plan) -> Iterator[_Line]:
    def row(way: Plan) -> str:
        host = f" ({_gib(way['host_bytes'])} of host memory for each process)" if way["host_bytes"] else ""
        return f"{way['tokens']:,} tokens{host}"

    here, *others = plan["longest_rows"] or [None]
    if here and here["tokens"]:
        yield _Line(f"By the same estimate, the longest row that fits has {row(here)}.")
    for way in others:
        yield _Line(f"With {way['flags']} on {way['world_size']} processes: {row(way)}.")


def _remedy(way: Plan, processes: int) -> str:
    more = f" on {way['world_size']} processes" if way["world_size"] > processes else ""
    more += ", which multiplies the global batch" if more and "--context_parallel" not in way["flags"] else ""
    return f"{way['flags']}{more} ({_gib(way['peak_memory_bytes'])})".lstrip()


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _listed(places: list[str], count: int, most: int) -> str:
    """A file is named once for its run of places."""
    shown, file = [], ""
    for place in places[:most]:
        shown.append(place.removeprefix(file))
        file = re.sub(r"(line|row) [^,]*$", "", place)
    return f" ({', '.join(shown)}{f' and {count - most:,} more' * (count > most)})."


def _histogram(lengths: Plan) -> Iterator[str]:
    yield f"Tokens in a sample: {lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,}"
    tallest = max(bar["samples"] for bar in lengths["histogram"])
    for bar in lengths["histogram"]:
        drawn = "#" * -(-bar["samples"] * _BAR_WIDTH // tallest)
        yield f"{bar['from']:>8,} to {bar['to']:<8,} {drawn:<{_BAR_WIDTH}} {bar['samples']:,}"


def _marked(stretch: Plan) -> Text:
    text, half = stretch["text"], _LONGEST_STRETCH // 2
    if len(text) > _LONGEST_STRETCH:
        text = f"{text[:half]} (... {len(text) - 2 * half:,} characters not shown ...) {text[-half:]}"
    return Text(f"[[{printable(text)}]]", "bold green") if stretch["is_target"] else Text(printable(text))


def shown_scores(results: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
    """The label and the digits of each that these results have. Beside a reward, the loss is only its negative."""
    of_functions = {key: (key.partition("/")[2], 3) for key in results if key.startswith("eval_rewards/")}
    known = {key: form for key, form in SCORES.items() if key in results}
    if "eval_reward" in known:
        del known["eval_loss"]
    if "classes" in results:  # whose words say nothing beside the accuracy
        known = {key: form for key, form in known.items() if not key.startswith("rouge")}
    known |= {name: (name, 3) for name in results.get("metrics", ()) if name in results}
    return known | (of_functions if len(of_functions) > 1 else {})


def interval_text(change: Mapping[str, float], digits: int) -> str:
    if change["samples"] < _FEWEST_SAMPLES:
        return "too few samples for an interval"
    return f"{change['low']:+.{digits}f} to {change['high']:+.{digits}f}" + (
        ", so it may be chance" if change["low"] <= 0 <= change["high"] else ""
    )


def scores_text(results: Mapping[str, Any]) -> str:
    base = results.get("base")
    shown = shown_scores(results)
    width = max(12, *(len(label) + 1 for label, _ in shown.values()))
    lines = [f"{'':<{width}}{'base':>10}{'tuned':>10}   change (95% interval)"] if base else []
    for key, (label, digits) in shown.items():
        values = (f"{scores[key]:.{digits}f}" if key in scores else "-" for scores in (base, results) if scores)
        line = f"{printable(label):<{width}}" + "".join(f"{value:>10}" for value in values)
        if change := results.get("difference", {}).get(key):
            line += f"   {change['value']:+.{digits}f} ({interval_text(change, digits)})"
        lines.append(line)
    lines += _class_lines(results)
    answered = f"{results['generated']:,} answered" if results["generated"] else "--generation_samples N adds ROUGE"
    saved = f" Each is in {printable(results['predictions'])}" if results["predictions"] else ""
    lines.append(f"\n{counted(results['samples'], 'sample')}; {answered}.{saved}")
    return "\n".join(lines)


def _class_lines(results: Mapping[str, Any]) -> Iterator[str]:
    """A row for each right label, and a column for each answer."""
    if "classes" not in results:
        return
    names = {name: f"{number} {printable(name)}" for number, name in enumerate(results["classes"], 1)}
    width, is_small = max(map(len, names.values())), len(names) <= _MOST_CLASSES_IN_A_MATRIX
    answered = "".join(f"{each:>6}" for each in (*range(1, len(names) + 1), "other"))
    yield f"\n{'':<{width}} precision  recall      F1" + (f"   answered:{answered}" if is_small else "")
    for name, own in results["classes"].items():
        counts = " " * 12 + "".join(f"{count:>6}" for count in results["confusion"][name].values())
        scores = f"{own['precision']:>10.1f}{own['recall']:>8.1f}{own['f1']:>8.1f}"
        yield f"{names[name]:<{width}}{scores}{counts if is_small else ''}"


def choice_lines(choices: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    return (f"Chosen: {as_flags(each['flags'])}  ({each['reason']})" for each in choices)


def sweep_text(sweep: Mapping[str, Any]) -> str:
    rows = [("trial", "steps", "eval loss", "settings")]
    for trial in sweep["trials"]:
        loss = "failed" if trial["eval_loss"] is None else f"{trial['eval_loss']:.4f}"
        loss += "" if trial.get("eval_score") is None else f", metric {trial['eval_score']:.4g}"
        remark = "  (best)" if trial["folder"] == sweep["best"] else "  (stopped early)" * (trial["state"] == "stopped")
        rows.append((Path(trial["folder"]).name, f"{trial['steps']:,}", loss, as_flags(trial["settings"]) + remark))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return printable("\n".join([*table, "", f"best    {sweep['best']}", f"report  {sweep['report']}"]))


def summary_text(results: Mapping[str, Any]) -> str:
    lines = []
    for answer in results.get("answers", [])[:_ANSWERS_SHOWN]:
        lines += [
            _field(label, answer[label])
            for label in ("prompt", "reference", "rejected", "before", "after")
            if label in answer
        ] + [""]
    if "classes" in results:
        lines += ["\n".join(_class_lines(results)).lstrip("\n"), ""]
    speed = f"{results['tokens_per_second']:,.0f} tokens/s"
    if "model_tflops" in results:
        speed += f", {results['model_tflops']:.3g} TFLOP/s per process"
    early = " (stopped early)" if results["stopped_early"] else ""
    lines.append(_field("trained", f"{counted(results['steps'], 'step')}{early} at {speed}"))
    if results["final_step"] != results["steps"]:
        lines.append(_field("final model", f"step {results['final_step']:,}, chosen by its evaluation"))
    for key, (label, digits) in shown_scores(results).items():
        is_telling = key == "exact_match" and results[key] > 0 and "classes" not in results
        if key in _IN_THE_SUMMARY or key not in SCORES or is_telling:
            values = [f"{scores[key]:.{digits}f}" for scores in (results["before"], results) if key in scores]
            lines.append(_field(_IN_THE_SUMMARY.get(key, printable(label)), " -> ".join(values)))
    lines.append(f"{'output':<{_LABEL_WIDTH}}{printable(results['output_dir'])}")
    lines += [_field("uploaded", results["hub_url"])] if "hub_url" in results else []
    return "\n".join(lines)


def _field(label: str, text: str) -> str:
    lines = [part for line in printable(text).splitlines() for part in textwrap.wrap(line, 100)]
    if len(lines) > 12:
        lines[8:-3] = ["[...]"]
    return f"{label:<{_LABEL_WIDTH - 1}} " + f"\n{' ' * _LABEL_WIDTH}".join(lines or ["(nothing)"])
