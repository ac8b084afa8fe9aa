import pytest

from tests.families.sweep import FINE, TYPES, outcome_of

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("model_type", TYPES)
def test_it_matches_the_oracle_or_is_refused(model_type, tokenizer, tmp_path):
    outcome, remark = outcome_of(model_type, tokenizer, tmp_path)
    if outcome == "not built":
        pytest.skip("cannot be built tiny")
    assert outcome in FINE, remark
