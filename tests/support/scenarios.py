"""A launcher's script: train with each of the settings in a JSON file, and note what each rank held."""

import json
import os
import sys
from pathlib import Path

from torch.distributed.tensor import DTensor

import finetune

if __name__ == "__main__":
    for settings in json.loads(Path(sys.argv[1]).read_text()):
        run = finetune.prepare(**settings)
        computed = set()
        run.model.model.layers[0].mlp.register_forward_hook(lambda *call, seen=computed: seen.add(str(call[-1].dtype)))
        run.train()
        weight = run.model.lm_head.weight
        held = {"sharded": isinstance(weight, DTensor), "weights": str(weight.dtype), "compute": sorted(computed)}
        Path(settings["output_dir"], f"rank{os.environ['RANK']}.json").write_text(json.dumps(held))
