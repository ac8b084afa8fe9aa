"""Samples as text."""

import itertools


def texts(samples, tokenizer):
    return [tokenizer.decode(sample["input_ids"]) for sample in samples]


def targets(samples, tokenizer):
    """Each stretch that carries loss."""
    runs = (itertools.groupby(sample["labels"], lambda label: label != -100) for sample in samples)
    return [tokenizer.decode(list(run)) for wanted, run in itertools.chain.from_iterable(runs) if wanted]


def report(splits):
    return splits.train_parts[0].report
