"""GRPO as a plain loop over `transformers`, one sequence at a time, on the completions that a reward was shown."""

import copy
import json
import os
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.support.oracle import Oracle, plain_model
from tests.support.tiny import write_jsonl

GENERATIONS = 4
ROWS = [{"prompt": f"Row {n}: {'and so on ' * (n % 5)}", "Number": n, "is_flat": n % 3 == 0} for n in range(14)]


def varied(completion_ids, is_flat, **_):
    """Every third row has equal rewards."""
    return [0.3 if flat else sum(ids) % 7 / 7 for ids, flat in zip(completion_ids, is_flat, strict=True)]


class Noting:
    """A reward of zero that writes down what it is shown, also from another process."""

    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(exist_ok=True)

    def __call__(self, completion_ids, Number, trainer_state, **_):
        with (self.folder / os.environ.get("RANK", "0")).open("a") as file:
            print(json.dumps([trainer_state.global_step, Number, completion_ids]), file=file)
        return [0.0] * len(Number)

    def of_step(self, index):
        """Each row's completions. A later call replaces an earlier one, such as the trial."""
        found = {}
        for line in (line for path in self.folder.iterdir() for line in path.read_text().splitlines()):
            step, numbers, completions = json.loads(line)
            if step == index and numbers.count(numbers[0]) >= GENERATIONS:
                found |= {n: [c for m, c in zip(numbers, completions, strict=True) if m == n] for n in numbers}
        return found


def with_rollouts(settings, notes="notes"):
    files = {"dataset": ROWS[:11], "eval_dataset": ROWS[11:]}
    settings = settings | {flag: write_jsonl(Path(f"{flag}.jsonl").absolute(), rows) for flag, rows in files.items()}
    sampling = {"num_generations": GENERATIONS, "max_new_tokens": 6, "generation_samples": 0}
    return settings | {"objective": "grpo", "reward": [varied, Noting(notes)], **sampling}


def save_stopping_model(folder, destination):
    """A tenth of its vocabulary ends a completion, so that their lengths differ."""
    model = plain_model(folder)
    model.generation_config.eos_token_id = list(range(0, 512, 10))
    model.save_pretrained(destination)
    AutoTokenizer.from_pretrained(folder).save_pretrained(destination)
    return str(destination)


class GrpoOracle(Oracle):
    def __init__(self, settings, run):
        super().__init__(settings, run)
        named = settings.get("reference_model")
        self.reference = plain_model(named) if named else copy.deepcopy(self.model)
        self.notes = settings["reward"][1]

    def read(self, path, tokenizer):
        prompts = (json.loads(line)["prompt"] for line in Path(path).read_text().splitlines())
        return [[tokenizer.bos_token_id, *tokenizer.encode(each, add_special_tokens=False)] for each in prompts]

    def _log_probs(self, model, prompt, completion):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return (logits / self.settings.get("temperature", 1)).log_softmax(-1)[range(len(completion)), completion]

    def backward(self, index):
        self.model.zero_grad()
        groups, beta = self.notes.of_step(index), self.settings.get("beta", 0)
        assert sorted(groups) == sorted(span.sample for [span] in self.schedule.step(index))
        losses, all_rewards, tokens = [], [], 0
        for row, completions in groups.items():
            rewards = torch.tensor(varied(completions, [ROWS[row]["is_flat"]] * GENERATIONS), dtype=torch.float64)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            all_rewards.append(rewards)
            for completion, advantage in zip(completions, advantages.tolist(), strict=True):
                own, fixed = (self._log_probs(m, self.samples[row], completion) for m in (self.model, self.reference))
                ratio, gap = (own - own.detach()).exp(), fixed.detach() - own
                clipped = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                losses.append(-clipped + beta * (gap.exp() - gap - 1))
                tokens += len(self.samples[row]) + len(completion)
        (loss := torch.cat(losses).mean()).backward()
        rewards, sampled = torch.cat(all_rewards), sum(map(len, losses))
        line = {"step": index + 1, "loss": loss.item(), "tokens": tokens, "target_tokens": sampled}
        figures = {"reward": rewards.mean().item(), "reward_std": rewards.std().item()}
        return line | figures | {"completion_length": sampled / len(losses)}
