"""Tensor and pipeline parallelism make the oracle's updates, alone and combined, and resume from each other."""

import functools
import itertools
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import finetune
from finetune.weights.reading import DcpReader
from tests.support.oracle import Oracle, assert_steps_match, assert_tensors_match, trained
from tests.support.ranks import Job, long_beyond_two_ranks
from tests.support.runs import LORA, metrics, saved_weights, train_each
from tests.support.tiny import demo_rows, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tie_word_embeddings")  # peft, on an adapted tied weight

TP, PP, FSDP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"enable_fsdp": True}
GLOBAL_BATCH = 8
TIED, UNTIED = "awkward_tied", "qwen2"


def lora_on(*targets, **options):
    return {"use_peft": True, "lora_config": LORA["lora_config"] | {"target_modules": list(targets), **options}}


# What decides the result, and so has an oracle of its own.
METHODS = {
    "full": {},
    "lora": LORA,
    "packed": {"batching_strategy": "packing", "packing_style": "concat", "context_length": 100},
    "ends": lora_on("embed_tokens", "lm_head", "o_proj", "up_proj", bias="lora_only"),
    "head": lora_on("lm_head"),  # leaves the first stage nothing to train
}
EVERY_KIND = list(itertools.product([TIED, UNTIED], ["full", "lora"]))
RULES = [
    "model.layers.$LAYER_ID.mlp.gate_proj.weight, model.layers.$LAYER_ID.mlp.up_proj.weight -> mlp.$LAYER_ID, axis=0",
    "model.embed_tokens.weight, lm_head.weight -> ends, axis=1",  # from the first stage and the last
    "ends -> ends, dtype='bfloat16'",
    "model.norm.weight -> _",
]
GATHERINGS = [
    rules | threshold for rules in ({}, {"rules": RULES}) for threshold in ({}, {"memory_growth_threshold": 1})
]
LAYOUTS = {
    "tp2": (2, TP, [*EVERY_KIND, ("qwen3", "full"), (TIED, "ends")]),
    "pp2": (2, PP, [*EVERY_KIND, (UNTIED, "head")]),
    "tp2-fsdp2": (4, TP | FSDP, EVERY_KIND),
    "pp2-fsdp2": (4, PP | FSDP, EVERY_KIND),
    "tp2-pp2": (4, TP | PP, EVERY_KIND),
    "tp2-pp2-fsdp2": (8, TP | PP | FSDP, [("qwen3_tied", "full")]),
    "tp2-pp2-ddp2": (8, TP | PP, [(TIED, "packed")]),
    "tp2-fsdp4": (8, TP | FSDP, [(TIED, "full")]),  # where DTensor would misplace shards of 513 rows
    "pp3-recomputed": (3, {"pipeline_parallel": 3, "activation_checkpointing": True}, [(TIED, "full")]),
    "tp2-pp2-stock": (4, TP | PP | {"fast_path": False}, [(TIED, "full")]),
    "tp2-pp2-offload": (4, TP | PP | FSDP | {"fsdp_cpu_offload": True}, [(TIED, "ends")]),
}


@pytest.fixture(scope="module")
def settings_for(base_settings, tiny_model, tmp_path_factory):
    """Steps of 8 rows and then of 1, which is fewer than the stages and than the data-parallel ranks."""
    folder = tmp_path_factory.mktemp("split")
    rows = [row | {"dialogue": row["dialogue"][: 40 + 15 * number]} for number, row in enumerate(demo_rows("train"))]
    shared = base_settings | {
        "dataset": write_jsonl(folder / "train.jsonl", rows[:9]),
        "eval_dataset": write_jsonl(folder / "eval.jsonl", rows[9:12]),
        "gradient_clipping": True,
        "batch_size_training": 1,
    }

    def settings_of(layout, model, method, name=""):
        ranks, options, _ = LAYOUTS.get(layout, (1, {}, None))
        data_ranks = ranks // options.get("tensor_parallel", 1) // options.get("pipeline_parallel", 1)
        return shared | options | METHODS[method] | {
            "model_name": tiny_model(model),
            "gradient_accumulation_steps": GLOBAL_BATCH // data_ranks,
            "output_dir": str(folder / f"{layout}-{model}-{method}{name}"),
        }  # fmt: skip

    return settings_of


@pytest.fixture(scope="module")
def assert_matches_oracle(settings_for):
    @functools.cache
    def trained_oracle(model, method):
        settings = settings_for("oracle", model, method)
        oracle = Oracle(settings, finetune.prepare(**settings))
        return oracle.train(), trained(oracle.model), oracle.eval_loss() if method != "packed" else None

    def check(settings, model, method):
        steps, weights, eval_loss = trained_oracle(model, method)
        assert_steps_match(metrics(settings["output_dir"]), steps)
        assert_tensors_match(saved_weights(settings), weights)
        if eval_loss is not None:  # the oracle evaluates whole samples, which a concat stream cuts
            assert metrics(settings["output_dir"], "eval_loss")[-1]["eval_loss"] == pytest.approx(eval_loss, abs=1e-4)

    return check


def checkpointed_weights(settings, step):
    reader = DcpReader(Path(settings["output_dir"], f"checkpoint-{step}"))
    tensors = {key: torch.empty(entry.size) for key, entry in reader.tensors.items() if key.startswith("model.")}
    reader.load_into(tensors)
    return {key.removeprefix("model."): tensor for key, tensor in tensors.items()}


def train_and_gather(*runs):
    """For each run, what `full_parameters` gives this rank: as it is, and for full training in every other way."""
    results = []
    for settings in runs:
        run = finetune.prepare(**settings)
        run.train()
        ways = GATHERINGS[: 1 if settings.get("use_peft") else None]
        results.append([dict(finetune.full_parameters(run.model, **way)) for way in ways])
    return results


@pytest.fixture(scope="module")
def launched(settings_for):
    """A layout's runs share one launch. Gives their settings, and what each rank gathered."""

    @functools.cache
    def launch(layout):
        ranks, options, cases = LAYOUTS[layout]
        runs = {case: settings_for(layout, *case) for case in cases}
        job = Job(ranks, train_and_gather, *runs.values())
        gathered = dict(zip(cases, zip(*job.results(), strict=True), strict=True))
        assert job.stderr.count("fast path.") == len(runs) * options.get("fast_path", True), job.stderr
        assert not [line for line in job.stderr.splitlines() if "Warning" in line and "tie_word_embeddings" not in line]
        return runs, gathered

    return launch


@pytest.fixture(scope="module")
def trained_in(launched):
    return lambda layout: launched(layout)[0]


@pytest.mark.parametrize("layout", long_beyond_two_ranks(LAYOUTS))
def test_each_layout_matches_the_oracle(trained_in, assert_matches_oracle, layout):
    for case, settings in trained_in(layout).items():
        assert_matches_oracle(settings, *case)


def with_rules_applied(tensors):
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith("gate_proj.weight")]:
        halves = tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))
        tensors[f"mlp.{name.split('.')[2]}"] = torch.cat(halves)
    tensors["ends"] = torch.cat([tensors.pop("model.embed_tokens.weight"), tensors.pop("lm_head.weight")], 1).bfloat16()
    del tensors["model.norm.weight"]
    return tensors


@pytest.mark.parametrize("layout", long_beyond_two_ranks(LAYOUTS))
def test_full_parameters_gives_every_rank_the_bits_of_the_shards(launched, layout):
    """The shards reach the last checkpoint without being gathered."""
    runs, gathered = launched(layout)
    for case, settings in runs.items():
        if not settings.get("use_peft"):
            plain = checkpointed_weights(settings, len(metrics(settings["output_dir"])))
            plain.setdefault("lm_head.weight", plain["model.embed_tokens.weight"])
            for of_rank in gathered[case]:
                for way, tensors in zip(GATHERINGS, of_rank, strict=True):
                    expected = with_rules_applied(plain) if "rules" in way else plain
                    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
        else:
            adapted = AutoPeftModelForCausalLM.from_pretrained(settings["output_dir"])
            for layer in (adapted.get_input_embeddings(), adapted.get_output_embeddings()):
                base = getattr(layer, "base_layer", layer)  # peft would merge both adapters into a tied weight
                base.weight = torch.nn.Parameter(base.weight.clone())
            expected = adapted.merge_and_unload().state_dict()
            for [tensors] in gathered[case]:
                assert_tensors_match(tensors, expected, tolerance=1e-6)


def after_epoch_1(settings):
    return {"resume_from_checkpoint": f"{settings['output_dir']}/checkpoint-2"}


@pytest.mark.parametrize("layout", ["tp2-fsdp2", "pp2-fsdp2", "tp2-pp2-fsdp2", "tp2-pp2-ddp2", "tp2-fsdp4"])
@pytest.mark.exhaustive
def test_one_process_resumes_from_any_layout(trained_in, settings_for, assert_matches_oracle, layout):
    for case, saved in trained_in(layout).items():
        # With the batch flags of the saved run, which would now give a smaller global batch.
        settings = saved | after_epoch_1(saved) | {"tensor_parallel": 1, "pipeline_parallel": 1, "enable_fsdp": False}
        settings["output_dir"] += "-on-one"
        finetune.main(**settings)
        assert_matches_oracle(settings, *case)


@pytest.mark.long
def test_layouts_resume_from_each_other(trained_in, settings_for, assert_matches_oracle):
    alone = settings_for("one", TIED, "full")
    finetune.main(**alone)
    moves = [
        (alone, "tp2-pp2", (TIED, "full")),
        (trained_in("tp2-fsdp2")[TIED, "full"], "pp2-fsdp2", (TIED, "full")),
        (trained_in("pp3-recomputed")[TIED, "full"], "tp2-fsdp2", (TIED, "full")),
        (trained_in("pp2-fsdp2")[UNTIED, "lora"], "tp2-pp2", (UNTIED, "lora")),
    ]
    runs = [
        settings_for(layout, *case, f"-resumed-{number}") | after_epoch_1(saved)
        for number, (saved, layout, case) in enumerate(moves)
    ]
    job = Job(4, train_each, *runs)
    job.results()
    assert "stays 8 rows. It was split over 2 and is now split over 1" in job.stderr
    for settings, (*_, case) in zip(runs, moves, strict=True):
        assert_matches_oracle(settings, *case)


@pytest.mark.exhaustive
def test_a_checkpoint_has_the_same_keys_and_shapes_in_every_layout(trained_in, settings_for):
    def entries(settings):
        reader = DcpReader(Path(settings["output_dir"], "checkpoint-4"))
        return {key: (entry.size, entry.properties.dtype) for key, entry in reader.tensors.items()}

    alone = settings_for("one", TIED, "full", "-keys")
    finetune.main(**alone)
    assert "model.model.embed_tokens.weight" in entries(alone) and "model.lm_head.weight" not in entries(alone)
    for layout in ("tp2", "pp2", "pp2-fsdp2", "tp2-pp2"):
        assert entries(trained_in(layout)[TIED, "full"]) == entries(alone)
