"""Judging generated text: the built-in checks, and the user's own functions."""
