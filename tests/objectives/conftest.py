import pytest

from tests.objectives.rollouts import save_stopping_model, with_rollouts


@pytest.fixture(scope="session")
def stopping_model(tiny_model, tmp_path_factory):
    return save_stopping_model(tiny_model(), tmp_path_factory.mktemp("stopping"))


@pytest.fixture
def grpo(settings, stopping_model):
    return with_rollouts(settings | {"model_name": stopping_model})
