import pytest

from finetune.config.export_settings import ExportSettings
from finetune.export.command import export_run


@pytest.fixture
def export():
    def run(checkpoint, output_dir="exported", **settings):
        return export_run(ExportSettings(checkpoint=checkpoint, output_dir=output_dir, **settings))

    return run
