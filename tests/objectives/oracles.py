"""The objectives as plain loops over `transformers`, one sequence at a time, written from the papers' formulas."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoTokenizer

import finetune
from tests.objectives.rollouts import GrpoOracle, with_rollouts
from tests.support.oracle import Oracle, assert_tensors_match, plain_model, trained
from tests.support.runs import metrics, record_gradients
from tests.support.tiny import brief_rows, write_jsonl

OF_PAIRS = ["dpo", "ipo", "simpo", "orpo"]
OBJECTIVES = [*OF_PAIRS, "kto", "distill"]


def pair_rows(split, count):
    """Each summary is chosen over the next row's."""
    rows = brief_rows(split, count + 1)
    return [
        {"prompt": f"{row['dialogue']}\nIn short:", "chosen": f" {row['summary']}", "rejected": f" {other['summary']}"}
        for row, other in itertools.pairwise(rows)
    ]


def with_objective(settings, objective, teacher=None, folder=Path()):
    """With data of its kind."""
    settings = settings | {"objective": objective, "generation_samples": 0}
    if objective == "grpo":
        return with_rollouts(settings)
    if objective == "distill":
        return settings | {"teacher_model": teacher, "distill_temperature": 2.0, "distill_weight": 0.7}
    for flag, rows in {"dataset": pair_rows("train", 11), "eval_dataset": pair_rows("validation", 3)}.items():
        if objective == "kto":
            sides = ["rejected" if number % 3 == 1 else "chosen" for number in range(len(rows))]
            labelled = zip(rows, sides, strict=True)
            rows = [
                {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in labelled
            ]
        settings[flag] = write_jsonl((folder / f"{objective}-{flag}.jsonl").absolute(), rows)
    return settings


def oracle_for(settings, run):
    kinds = {"distill": DistillationOracle, "grpo": GrpoOracle}
    return kinds.get(settings["objective"], PreferenceOracle)(settings, run)


class DistillationOracle(Oracle):
    def _loss(self, sample, start=0, stop=None):
        (tokens, prompt), settings = sample, self.settings
        given, temperature = torch.tensor([tokens[start:stop]]), settings.get("distill_temperature", 1)
        at = [place for place in range(start, stop or len(tokens)) if prompt <= place + 1 < len(tokens)]
        self.teacher = getattr(self, "teacher", None) or plain_model(settings["teacher_model"]).requires_grad_(False)
        ours, theirs = (
            model(input_ids=given).logits[0, [p - start for p in at]] for model in (self.model, self.teacher)
        )
        width, weight = min(ours.shape[1], theirs.shape[1]), settings.get("distill_weight", 1)
        student, teacher = ((logits[:, :width] / temperature).log_softmax(-1) for logits in (ours, theirs))
        hard = cross_entropy(ours, torch.tensor([tokens[p + 1] for p in at], dtype=torch.long), reduction="sum")
        return weight * temperature**2 * (teacher.exp() * (teacher - student)).sum() + (1 - weight) * hard, len(at)


class PreferenceOracle(Oracle):
    def __init__(self, settings, run):
        super().__init__(settings, run)
        self.tokenizer = AutoTokenizer.from_pretrained(settings["model_name"])
        named = settings.get("reference_model")
        self.reference = plain_model(named) if named else copy.deepcopy(self.model)

    def read(self, path, _):
        return [json.loads(line) for line in Path(path).read_text().splitlines()]

    def scored(self, prompt, answer):
        """The log-probability, the answer's length, the reference's log-probability, and all tokens."""
        asked = [self.tokenizer.bos_token_id, *self.tokenizer.encode(prompt, add_special_tokens=False)]
        said = [*self.tokenizer.encode(answer, add_special_tokens=False), self.tokenizer.eos_token_id]
        logits = (model(torch.tensor([asked + said])).logits[0] for model in (self.model, self.reference))
        own, fixed = (-cross_entropy(each[len(asked) - 1 : -1], torch.tensor(said), reduction="sum") for each in logits)
        return own, len(said), fixed.detach(), len(asked + said)

    def of_rows(self, rows):
        """The mean loss, and the line's other keys."""
        objective = self.settings["objective"]
        beta = self.settings.get("beta", 2.0 if objective == "simpo" else 0.1)
        sides = ["completion"] if objective == "kto" else ["chosen", "rejected"]
        columns = [zip(*(self.scored(row["prompt"], row[side]) for row in rows), strict=True) for side in sides]
        lp, n, fixed, tokens = (
            torch.stack([torch.stack(list(map(torch.as_tensor, side))) for side in each])
            for each in zip(*columns, strict=True)
        )
        r, mean, counts = lp - fixed, lp / n, {"tokens": int(tokens.sum()), "target_tokens": int(n.sum())}
        if objective == "kto":
            crossed = [self.scored(row["prompt"], rows[at - 1]["completion"]) for at, row in enumerate(rows)]
            z = max(sum(float(own.detach() - theirs) for own, _, theirs, _ in crossed) / len(rows), 0)
            self.baselines = [*getattr(self, "baselines", ()), z]
            good = torch.tensor([row["label"] for row in rows])
            losses = torch.where(good, 1 - (beta * (r[0] - z)).sigmoid(), 1 - (beta * (z - r[0])).sigmoid())
            kinds = {"reward_chosen": r[0, good], "reward_rejected": r[0, ~good]}
            return losses.mean(), counts | {key: beta * own.mean().item() for key, own in kinds.items() if len(own)}
        odds = mean.exp().logit()
        losses = {
            "dpo": -logsigmoid(beta * (r[0] - r[1])),
            "ipo": (r[0] / n[0] - r[1] / n[1] - 1 / (2 * beta)) ** 2,
            "simpo": -logsigmoid(beta * (mean[0] - mean[1]) - self.settings.get("margin", 0.5)),
            "orpo": -mean[0] - beta * logsigmoid(odds[0] - odds[1]),
        }[objective]
        chosen, rejected = beta * (r if objective in ("dpo", "ipo") else mean).detach()
        figures = {"reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
        if (chosen - rejected).abs().min() > 1e-4:  # or rounding decides
            figures["reward_accuracy"] = (chosen > rejected).float()
        return losses.mean(), counts | {key: own.mean().item() for key, own in figures.items()}

    def backward(self, index):
        self.model.zero_grad()
        loss, line = self.of_rows([self.samples[span.sample] for row in self.schedule.step(index) for span in row])
        loss.backward()
        return {"step": index + 1, "loss": loss.item(), **line}

    @torch.no_grad()
    def evaluation(self):
        loss, line = self.of_rows(self.eval_samples)
        return {"eval_loss": loss.item(), **{f"eval_{key}": line[key] for key in line if "reward" in key}}

    def eval_loss(self):
        return self.evaluation()["eval_loss"]


def assert_has(line, wanted):
    assert {key: line[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)


def assert_two_steps_match(settings):
    """The second starts from weights that are no longer the reference's."""
    settings = settings | {"max_train_step": 2}
    run = finetune.prepare(**settings)
    assert run._loop.step.forward.name == ("fast" if settings.get("fast_path", True) else "stock")
    oracle, gradients, before_second = oracle_for(settings, run), record_gradients(run), []
    run.optimizer.register_step_pre_hook(
        lambda *_: before_second.append({n: w.clone() for n, w in trained(run.model).items()})
    )
    run.train()
    for index, (line, found, weights) in enumerate(zip(metrics("out"), gradients, before_second, strict=True)):
        oracle.model.load_state_dict(weights, strict=False)
        assert_has(line, {key: value for key, value in oracle.backward(index).items() if key != "grad_norm"})
        assert_tensors_match(found, oracle.gradients(), relative=True)
    oracle.model.load_state_dict(trained(run.model), strict=False)
    return oracle
