"""Every family on two processes: sharded, copied, and split where its row allows that."""

import pytest
import torch
from transformers import AutoConfig

import finetune
from finetune.errors import InputError
from finetune.model.architectures import architecture_of
from tests.adapters.methods import NF4
from tests.families.support import (
    EVERY_FAMILY,
    PACKED,
    assert_same_logits,
    exhaustive_but,
    export,
    on_two_ranks,
    plainly_loaded,
    save_dequantised,
)
from tests.support.oracle import Oracle, assert_tensors_match, plain_model, trained
from tests.support.runs import LORA, metrics, randomise_adapter

FSDP = {"enable_fsdp": True}
LAYOUTS = {
    "fsdp": FSDP,
    "fsdp_lora": FSDP | LORA | {"activation_checkpointing": True},
    "fsdp_qlora": FSDP | LORA | NF4,
    "ddp": {},
    "tensor": {"tensor_parallel": 2},
    "pipeline": {"pipeline_parallel": 2},
}


def is_allowed(layout, folder):
    row = architecture_of(AutoConfig.from_pretrained(folder).model_type)
    return {"tensor": row.splits_matrices, "pipeline": row.splits_layers}.get(layout, True)


@pytest.mark.parametrize("layout", exhaustive_but(["fsdp"], LAYOUTS))
def test_loss_and_gradients_on_two_processes(settings, tiny_model, layout, tmp_path):
    options, runs, oracles = LAYOUTS[layout], [], []
    settings |= PACKED | {"max_train_step": 1, "save_model": True, "micro_batch_tokens": 400}
    for family in (family for family in EVERY_FAMILY if is_allowed(layout, tiny_model(family))):
        own = settings | options | {"model_name": tiny_model(family), "output_dir": str(tmp_path / family)}
        base = save_dequantised(own, tmp_path / f"{family}-dense") if "quantization" in own else own["model_name"]
        alone = settings | (LORA if "use_peft" in own else {}) | {"model_name": base}
        run = finetune.prepare(**alone)
        randomise_adapter(run.model)
        oracles.append((Oracle(alone, run), base))
        start = {name: weight.detach() for name, weight in trained(run.model).items() if "lora_" in name}
        runs.append((own | {"batch_size_training": 2 if layout in ("tensor", "pipeline") else 1}, start))
    gradients, said = on_two_ranks(runs)
    assert said.count("fast path.") == len(runs) and "goes without" not in said
    for (own, _), (oracle, base), found in zip(runs, oracles, gradients, strict=True):
        assert metrics(own["output_dir"])[0]["loss"] == pytest.approx(oracle.backward(0)["loss"], abs=1e-4)
        right = oracle.gradients()
        assert_tensors_match({name: found[name] for name in right}, right, relative=True)
        exported = export(f"{own['output_dir']}/checkpoint-1", f"{own['output_dir']}-exported")
        assert_same_logits(plain_model(exported), plainly_loaded(own["output_dir"], base))


@pytest.mark.parametrize(("family", "flag"), [("qwen3_moe", "tensor_parallel"), ("gemma4", "pipeline_parallel")])
def test_a_layout_that_a_family_does_not_allow_is_refused_by_name(settings, tiny_model, family, flag):
    config = AutoConfig.from_pretrained(tiny_model(family))
    config.save_pretrained("only_a_config")
    with pytest.raises(InputError, match=rf"--{flag} splits these.* is a {config.model_type} model.*--enable_fsdp"):
        finetune.prepare(**settings | {"model_name": "only_a_config", flag: 2})


def test_a_pipeline_recomputes_with_each_micro_batchs_own_dropout(settings, tiny_model, tmp_path):
    settings |= PACKED | {"model_name": tiny_model("olmo2"), "pipeline_parallel": 2, "micro_batch_tokens": 300}
    settings |= {"use_peft": True, "target_modules": "all-linear", "lora_dropout": 0.3, "max_train_step": 2}
    runs = [(settings | {"activation_checkpointing": on, "output_dir": str(tmp_path / str(on))}, {}) for on in (0, 1)]
    _, kept, _, recomputed = on_two_ranks(runs)[0]
    torch.testing.assert_close(recomputed, kept)
