# The reference run of docs/performance.md: one epoch of LoRA on SAMSum.
model_name: HuggingFaceTB/SmolLM2-135M
dataset: samsum_dataset
batching_strategy: padding
batch_size_training: 8
num_epochs: 1
lr: 3e-4
use_peft: true
lora_config:
  r: 16
  lora_alpha: 32
  lora_dropout: 0
  target_modules: all-linear
