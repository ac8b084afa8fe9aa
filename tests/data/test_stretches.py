"""How a micro-batch's tokens are dealt to tiles and ranks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.micro_batches import MicroBatch, Segment, positions_in, size_of
from finetune.data.stretches import stretches_of


def dealt(samples, ranks, most=None):
    batch = MicroBatch.of([Segment(*[torch.tensor(each)] * 2) for each in samples], torch.device("cpu"), least_saving=0)
    return batch, stretches_of(batch.lengths, batch.keys, ranks, most)


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=40), min_size=1, max_size=6),
    st.integers(1, 5),
    st.none() | st.integers(1, 20),
)
def test_each_token_is_dealt_once_with_its_whole_past(samples, ranks, most):
    batch, stretches = dealt(samples, ranks, most)
    tokens, seen = batch.input_ids[0].tolist(), []
    for stretch in stretches:
        [size] = {sum(hand.lengths) for hand in stretch.hands}
        assert size <= (most or size) and len(stretch.hands) == ranks
        places = np.concatenate([positions_in(hand.places) for hand in stretch.hands])
        assert sorted(places) == list(stretch.places)
        seen += stretch.places
        for keys in (positions_in(spans) for hand in stretch.hands for spans in hand.keys):
            if keys[-1] < len(tokens):
                past = [tokens[at] for at in keys]
                assert any(sample[: len(past)] == past for sample in samples)
                assert batch.position_ids[0, keys].tolist() == list(range(len(keys)))
            else:
                assert keys[0] == len(tokens), "padding sees only itself"
    assert seen == list(range(len(seen))) and 0 <= len(seen) - len(tokens) < ranks


@pytest.mark.parametrize("most", [None, 1000])
@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("lengths", [[16384], [9001, 17, 5000, 301]], ids=["one row", "packed"])
def test_the_ranks_have_equally_many_pairs_to_attend_to_in_each_stretch(lengths, ranks, most):
    for stretch in dealt([[number] * length for number, length in enumerate(lengths)], ranks, most)[1]:
        pairs = [
            sum(sum(range(size_of(keys), size_of(keys) - length, -1)) for length, keys in zip(*hand, strict=True))
            for hand in stretch.hands
        ]
        assert max(pairs) - min(pairs) <= 2 * sum(lengths), "each half of a sample may leave one token over"
