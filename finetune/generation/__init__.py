"""One sampler, for `generate`, `evaluate` and rollouts."""
