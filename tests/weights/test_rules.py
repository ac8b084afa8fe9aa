import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import finetune
from finetune.errors import InputError
from finetune.weights.rule_syntax import DTYPES, parse_rules

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

SHAPES = {
    "a": (2, 3),
    "b": (2, 5),
    "v": (4,),
    "l.0.x": (2,),
    "l.0.y": (2,),
    "l.10.x": (3,),
    "l.10.y": (1,),
    "l.2.x": (1,),
}


def values():
    return {
        name: np.arange(np.prod(shape), dtype="f4").reshape(shape) + 100 * n
        for n, (name, shape) in enumerate(SHAPES.items())
    }


def applied(rules, threshold=2**30):
    module = nn.Module()
    module.state_dict = lambda **_: {name: torch.tensor(array) for name, array in values().items()}
    return finetune.full_parameters(module, rules, threshold)


def assert_equal(pairs, expected):
    found = {name: tensor.numpy() for name, tensor in pairs}
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


A, B, V = (values()[name] for name in "abv")


@pytest.mark.parametrize(
    ("rules", "gone", "new"),
    [
        (["a -> c"], "a", {"c": A}),
        (["a, b -> c, axis=1"], "a b", {"c": np.hstack([A, B])}),
        (["a^T, b^T -> c"], "a b", {"c": np.vstack([A.T, B.T])}),
        (["a -> c, d, axis=0"], "a", {"c": A[:1], "d": A[1:]}),
        (["b -> c, _, b, axis=-1, sizes=[1,2,2]"], "b", {"c": B[:, :1], "b": B[:, 3:]}),
        (["a -> a, dtype='float64'"], "a", {"a": A.astype("f8")}),
        (["a -> c, permute=[1,0]", "c^T -> d  # and back"], "a", {"d": A}),
        (["a, v -> _", "b -> a"], "a b v", {"a": B}),
        (["a -> a, dtype=fp16", "a, b -> c, axis=1, dtype=fp32"], "a b", {"c": np.hstack([A, B])}),
        (["l.$LAYER_ID.y -> y$LAYER_ID"], "l.0.y l.10.y", {"y0": values()["l.0.y"], "y10": values()["l.10.y"]}),
        ("# two lines\nv -> w\n\nw -> u", "v", {"u": V}),
    ],
)
def test_each_kind_of_rule(rules, gone, new):
    assert_equal(applied(rules), {name: array for name, array in values().items() if name not in gone.split()} | new)


def test_results_take_the_place_of_their_first_source():
    assert [name for name, _ in applied(["b -> c, d", "l.$LAYER_ID.x -> _"])] == ["a", "c", "d", "v", "l.0.y", "l.10.y"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [  # the bar marks the position that is reported
        ("|", "a tensor's name"),
        ("a |b", "`->`"),
        ("a |=> b", "`->`"),
        ("a -> b |c", "a comma or the end"),
        ("a -> b |-> c", "a comma or the end"),
        ("a -> b,|", "a tensor's name"),
        ("a -> b, c, axis=0, |d", "Names come before"),
        ("a -> b, c, |dim=0", "no option dim"),
        ("a -> b, c, axis=0, |axis=1", "twice"),
        ("a -> b, c, axis=|x", "whole number"),
        ("a -> b, c, sizes=[1 |1]", "a comma or `]`"),
        ("a -> a, dtype=|'int4'", "no dtype int4"),
        ("a -> c, |axis=0", "neither joins nor splits"),
        ("a -> _, |dtype=bf16", "drops"),
        ("a^T -> c, |permute=[1,0]", "transposes"),
        ("a -> |c^T", "before the arrow"),
        ("|_ -> a", "after the arrow"),
        ("a, b -> c, |d", "not both"),
        ("|l.$LAYER.x -> _", "only placeholder"),
        ("a -> |c$LAYER_ID", "no value"),
        ("|l.10.z -> _", "Did you mean l.10."),
        ("|l.$LAYER_ID.xx -> _", "Did you mean l.$LAYER_ID.x?"),
        ("l.$LAYER_ID.x, |l.$LAYER_ID.y -> z$LAYER_ID", "no tensor l.2.y"),
        ("l.$LAYER_ID.x -> |z", "z exists already"),
        ("|v -> w", "used it up (Rule 1)"),
        ("a -> |b", "b exists already"),
        ("a -> c, |c", "c exists already"),
        ("a, |b -> c, axis=0", "[2, 3] and b has the shape [2, 5]"),
        ("a, |u -> c", "only along axis 0"),
        ("l.0.x, |u -> c", "with dtype"),
        ("a, b -> c, |axis=2", "no axis 2"),
        ("|a -> c, d, axis=1", "3 does not divide into 2"),
        ("b -> c, d, axis=1, |sizes=[1,3]", "add up to 4, not 5"),
        ("b -> c, d, axis=1, |sizes=[5]", "give 2 sizes"),
        ("b -> c, d, axis=1, |sizes=[6,-1]", "above zero"),
        ("|u^T -> c", "for matrices"),
        ("a -> c, |permute=[0,0]", "each of its axes once"),
    ],
)
def test_a_bad_rule_is_reported_at_once_with_its_text_and_position(rule, message):
    text, column = rule.replace("|", ""), rule.index("|")
    with pytest.raises(InputError) as refusal:
        applied(["v -> u, dtype=fp16", text])
    first, shown, caret = str(refusal.value).split("\n")
    assert first.startswith(f"Rule 2, column {column + 1}: ")
    assert message in first
    assert (shown, caret) == (f"  {text}", f"  {' ' * column}^")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_as_editors_save_it(encoding, line_end):
    lines = ["# Caf\xe9", "", "\ta\xa0->  c, dtype=\u2018float64\u2019 # cast", "v->_"]
    Path("rules.txt").write_bytes(line_end.join(lines).encode(encoding))
    expected = {name: array for name, array in values().items() if name not in "av"} | {"c": A.astype("f8")}
    assert_equal(applied(Path("rules.txt")), expected)
    Path("rules.txt").write_bytes(line_end.join([*lines, "v -> w"]).encode(encoding))
    with pytest.raises(InputError, match=r"rules.txt, line 5, column 1: there is no tensor v"):
        applied(Path("rules.txt"))


def test_a_file_without_rules():
    with pytest.raises(InputError, match="Cannot read"):
        applied(Path("rules.txt"))
    Path("rules.txt").write_text("# a -> b\n")
    with pytest.raises(InputError, match="holds no rule"):
        applied(Path("rules.txt"))


names = st.text("abT01._-/", min_size=1, max_size=8).filter(lambda name: name != "_")
spaces = st.sampled_from(["", " ", "  ", "\t"])


@seeded
@given(st.lists(st.tuples(names, st.booleans()), min_size=2, max_size=4), names, st.integers(-9, 9), st.data())
def test_parsing_gives_back_what_was_written_however_it_is_spaced(sources, target, axis, data):
    dtype, quote = data.draw(st.sampled_from(sorted(DTYPES))), data.draw(st.sampled_from(["", "'", '"']))
    options = data.draw(st.permutations([[",", "axis", "=", str(axis)], [",", "dtype", "=", quote + dtype + quote]]))
    tokens = [token for name, turned in sources for token in (",", name + "^T" * turned)][1:]
    tokens += ["->", target, *options[0], *options[1], data.draw(st.sampled_from(["", "# a -> b"]))]
    text = "".join(data.draw(spaces) + token for token in tokens)
    [rule] = parse_rules([text])
    assert [(name.text, name.transposed) for name in rule.sources] == sources
    assert ([name.text for name in rule.targets], rule.options) == ([target], {"axis": axis, "dtype": DTYPES[dtype]})
    assert all(text[name.column :].startswith(name.text) for name in (*rule.sources, *rule.targets))


FRAGMENTS = (
    "a b c v _ l.$LAYER_ID.x $ ^T -> -> , , axis= sizes= permute= dtype= [ ] 0 1 -1 [1,0] [1,1] bf16 ' # \u0663 ("
)


@seeded
@given(
    st.sampled_from(["", "a -> c", "a, b -> c, ", "b -> c, d, "]),
    st.lists(st.sampled_from(FRAGMENTS.split()), max_size=5),
)
def test_any_text_is_applied_or_refused_with_a_position_inside_it(start, fragments):
    text = start + " ".join(fragments)
    try:
        tensors = applied([text])
    except InputError as error:
        assert int(re.match(r"Rule 1, column (\d+): ", str(error))[1]) <= len(text) + 1
    else:
        assert dict(tensors)  # what passed the checks does not fail later


@seeded
@given(st.data())
def test_chains_of_rules_do_what_numpy_does(data):
    expected, rules = values(), []
    for number in range(data.draw(st.integers(1, 6))):
        name, new = data.draw(st.sampled_from(sorted(expected))), f"n{number}"
        array = expected.pop(name)
        axis = data.draw(st.integers(-array.ndim, array.ndim - 1))
        kind = data.draw(st.sampled_from(["split", "join", "permute", "cast", "drop"]))
        if kind == "split" and array.shape[axis] > 1:
            size = data.draw(st.integers(1, array.shape[axis] - 1))
            rules.append(f"{name} -> {new}, {name}, axis={axis}, sizes=[{size}, {array.shape[axis] - size}]")
            expected[new], expected[name] = np.split(array, [size], axis)
        elif kind == "join":
            rest = np.delete(array.shape, axis).tolist()
            fitting = [
                n for n, a in expected.items() if a.ndim == array.ndim and np.delete(a.shape, axis).tolist() == rest
            ]
            other = data.draw(st.sampled_from([*fitting, name]))
            rules.append(f"{name}, {other} -> {new}, axis={axis}, dtype='float64'")
            expected[new] = np.concatenate([array, expected.pop(other, array)], axis, dtype="f8")
        elif kind == "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            rules.append(f"{name} -> {new}, permute={list(order)}")
            expected[new] = array.transpose(order)
        elif kind == "drop":
            rules.append(f"{name} -> _")
        else:
            rules.append(f"{name} -> {name}, dtype='float16'")
            expected[name] = array.astype("f2")
    assert_equal(applied(rules, data.draw(st.sampled_from([1, 40, 2**30]))), expected)
