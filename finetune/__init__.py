"""Exact, fast and forthcoming fine-tuning for Llama-family models."""

from finetune.commands import main, prepare

__all__ = ["main", "prepare"]
