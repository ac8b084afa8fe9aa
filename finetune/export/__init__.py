"""Writing models that plain transformers and peft read."""
