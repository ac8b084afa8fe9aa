import functools

import pytest

from tests.vision.models import save_vision_model, write_rows


@pytest.fixture(scope="session")
def vision_settings(tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("pictures"))

    @functools.cache
    def settings_for(family="mllama"):
        return {
            "model_name": save_vision_model(family, tmp_path_factory.mktemp(family)),
            "dataset": rows,
            "eval_dataset": rows,
            "batching_strategy": "padding",
            "batch_size_training": 2,
            "num_epochs": 1,
            "lr": 1e-4,
            "mixed_precision": "no",
            "device": "cpu",
            "output_dir": "out",
        }

    return settings_for
