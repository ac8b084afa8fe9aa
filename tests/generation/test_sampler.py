"""The sampler beside plain transformers: its distribution, and that no batch or rank changes a sequence."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

from finetune.cli import run_command
from finetune.data.tokenizing.encoder import Question
from finetune.errors import TrainingError
from finetune.generation.generator import GREEDY, Generator, Request, Room, _dealt
from finetune.generation.sampling import Key, Sampling
from finetune.model.precision import Precision
from finetune.parallel.world import World
from tests.support.oracle import plain_model
from tests.support.ranks import Job
from tests.support.tiny import FAMILIES, MULTIMODAL, NEWER_FAMILIES, write_jsonl

PROMPTS = [[1, 40, 41], [1, *range(100, 170)], [1, 7, 7, 9, 300], [1, *range(200, 245)]]


def generator_of(folder, tokenizer, room=None, stops=range(0, 512, 10)):
    model = plain_model(folder)
    model.generation_config.eos_token_id = list(stops)
    return Generator(model, tokenizer, Precision(torch.float32, torch.float32), World(0, 1, torch.device("cpu")), room)


def requests_of(prompts, each=1, step=0):
    keys = [Key(row, step, place) for row in range(len(prompts)) for place in range(each)]
    return [Request(Question(prompts[key.row], {}), key) for key in keys]


def distribution(model, tokens, sampling):
    """From the definitions."""
    logits = model(torch.tensor([tokens])).logits[0, -1].detach().double().numpy()
    seen, penalty = sorted(set(tokens)), sampling.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    weights = np.exp((logits - logits.max()) / sampling.temperature)
    order = np.argsort(-weights)
    weights[order[sampling.top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= sampling.top_p * weights.sum()]] = 0
    return weights / weights.sum()


def assert_drawn_from(tokens, probabilities):
    """Pearson's test at four standard deviations, with the rare tokens as one."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    rare = expected < 5
    counts, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected))
    statistic, freedom = ((counts - expected) ** 2 / np.maximum(expected, 1e-9)).sum(), len(counts) - 1
    assert freedom > 4 and statistic < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "sampling",
    [Sampling(1.0), Sampling(0.5, seed=1), Sampling(1.3, top_k=12), Sampling(0.7, top_p=0.6, repetition_penalty=3.0)],
    ids=str,
)
def test_the_frequencies_are_the_models(tiny_model, tokenizer, sampling):
    generator, prompt = generator_of(tiny_model(), tokenizer, Room(10**5, 10**7), stops=[]), PROMPTS[3]
    drawn = [each.tokens for each in generator.complete(requests_of([prompt[:9]], 12_000), 2, sampling)]
    assert_drawn_from([first for first, _ in drawn], distribution(generator.model, prompt[:9], sampling))
    [(commonest, _)] = Counter(first for first, _ in drawn).most_common(1)
    following = [second for first, second in drawn if first == commonest]
    if len(following) > 600:
        assert_drawn_from(following, distribution(generator.model, [*prompt[:9], commonest], sampling))
    else:
        assert sampling.temperature == 1


@pytest.mark.parametrize("family", [*FAMILIES, *NEWER_FAMILIES, *MULTIMODAL, "own_attention"])
def test_a_batch_changes_no_sequence(tiny_model, tokenizer, family):
    together, alone = (generator_of(tiny_model(family), tokenizer, room) for room in (None, Room(1, 10**6)))
    sampling, requests = Sampling(1.0, repetition_penalty=1.5), requests_of(PROMPTS, 2)
    sampled = together.complete(requests, 8, sampling)
    assert sampled == alone.complete(requests, 8, sampling)
    assert all(each.is_truncated == bool(each.tokens[-1] % 10) for each in sampled)
    assert len({len(each.tokens) for each in sampled}) > 1
    for prompt, found in zip(PROMPTS, together.complete(requests_of(PROMPTS), 8, GREEDY), strict=True):
        given = torch.tensor([prompt])
        plain = alone.model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=8, do_sample=False)
        assert found.tokens == plain[0, len(prompt) :].tolist()


def test_the_seed_the_step_the_row_and_the_place_each_change_it(tiny_model, tokenizer):
    generator, requests = generator_of(tiny_model(), tokenizer, stops=[]), requests_of([PROMPTS[0]] * 2, 2)
    drawn = generator.complete(requests + requests_of(PROMPTS[:1], step=1), 6, Sampling(1.0))
    drawn += generator.complete(requests[:1], 6, Sampling(1.0, seed=1))
    assert len({tuple(each.tokens) for each in drawn}) == 6


def test_logits_that_are_not_finite_are_not_sampled_from(tiny_model, tokenizer):
    generator = generator_of(tiny_model(), tokenizer)
    generator.model.lm_head.weight.data[5] = torch.nan
    for sampling in (GREEDY, Sampling(1.0)):
        with pytest.raises(TrainingError, match="logits are not finite"):
            generator.complete(requests_of(PROMPTS), 2, sampling)


def test_a_generation_configs_bans_hold_for_answers_and_not_for_rollouts(tiny_model, tokenizer):
    generator, requests = generator_of(tiny_model(), tokenizer), requests_of(PROMPTS)
    free = generator.complete(requests, 3, Sampling(1.0))
    generator.model.generation_config.suppress_tokens = [each.tokens[0] for each in free]
    assert generator.complete(requests, 3, Sampling(1.0, for_rollouts=True)) == free
    assert generator.complete(requests, 3, Sampling(1.0)) != free


def test_no_more_prompts_are_computed_at_once_than_there_is_room_for(tiny_model, tokenizer):
    generator, shapes = generator_of(tiny_model(), tokenizer, Room(100, 700, 15), stops=[]), []
    generator.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    generator.complete(requests_of([[1, 2, 3, 4, 5 + row] for row in range(3)], 4), 2, GREEDY)
    assert shapes == [(2, 5), (8, 1), (1, 5), (4, 1)]


def test_each_rank_gets_whole_groups_of_like_length_and_as_many_tokens():
    requests = requests_of([[1] * length for length in (28, 8, 8, 8)], 2)
    assert _dealt(requests, 2, 2) == [[2, 3, 4, 5, 6, 7], [0, 1]]
    assert _dealt([], 2, 2) == [[], []]


def run_each(*commands):
    assert [run_command(command) for command in commands] == [0] * len(commands)


def test_generate_samples_alike_on_any_layout(tiny_model, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Say " + "more " * (n % 3)} for n in range(7)])
    command = ["generate", "--checkpoint", tiny_model(), "--dataset", rows, "--max_new_tokens", "5"]
    command += ["--mixed_precision", "no"]

    def answers(*more):
        run_each([*command, *more])
        said = capsys.readouterr()
        assert "warning" not in said.err
        return [json.loads(line)["answer"] for line in said.out.splitlines()]

    greedy, sampled = answers(), answers("--top_p", "0.9")
    assert len(set(greedy)) == 3 and len(set(sampled)) == 7
    assert answers("--temperature", "2", "--top_k", "1") == greedy
    assert answers("--top_p", "0.9", "--seed", "1") != sampled == answers("--top_p", "0.9", "--temperature", "1")
    layouts = [[], ["--enable_fsdp"], ["--tensor_parallel", "2"], ["--pipeline_parallel", "2"]]
    job = Job(2, run_each, *([*command, "--top_p", "0.9", *layout] for layout in layouts))
    job.results()
    assert [json.loads(line)["answer"] for line in job.stdout.splitlines()] == sampled * 4
