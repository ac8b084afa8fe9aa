"""Where the time of a training step goes on a CPU, by kind of operation.

    python -m benchmarks.operations [--work lora|full|prefix|long] [--dataset samsum.csv]

The shares are of the time that torch's profiler gives to each operation itself, without those it calls.
"""

import argparse
import tempfile
from collections import defaultdict

from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile, schedule

import finetune
from benchmarks.works import LORA, WORKS, add_job_arguments, job_of, write_rows

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_")
_BY_NAME = {
    "attention's products": ("aten::bmm", "aten::baddbmm", "aten::baddbmm_"),
    "softmax": ("aten::_softmax", "aten::_softmax_backward_data", "aten::_log_softmax"),
    "casts and copies": ("aten::copy_", "aten::cat", "aten::index_select", "aten::fill_"),
}


def kind_of(event: FunctionEvent) -> str:
    if event.name in _PRODUCTS:
        is_low_rank = any(LORA["r"] in shape for shape in event.input_shapes)
        return "adapters' products" if is_low_rank else "weights' products"
    return next((kind for kind, names in _BY_NAME.items() if event.name in names), "the rest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", default="lora", choices=WORKS)
    add_job_arguments(parser, steps=2)
    arguments = parser.parse_args()
    timed = schedule(wait=arguments.warmup - 1, warmup=1, active=arguments.steps, repeat=1)
    with tempfile.TemporaryDirectory() as scratch:
        job = job_of(arguments, arguments.work, scratch)
        write_rows(job)
        run = finetune.prepare(**job.settings() | {"device": "cpu", "compile": True})
        with profile(activities=[ProfilerActivity.CPU], schedule=timed, record_shapes=True) as profiler:
            run.optimizer.register_step_post_hook(lambda *_: profiler.step())
            run.train()
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events() or []:
        if not event.name.startswith("ProfilerStep"):
            times[kind_of(event)] += event.self_cpu_time_total
    for kind, spent in sorted(times.items(), key=lambda item: -item[1]):
        print(f"{kind}: {spent / sum(times.values()):.0%}")


if __name__ == "__main__":
    main()
