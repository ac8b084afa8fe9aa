"""Knowing a run's memory before it starts, and choosing the execution that fits."""
