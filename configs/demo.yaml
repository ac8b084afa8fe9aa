# A LoRA adapter for SmolLM2-135M on the bundled dialogues. Runs on a laptop's CPU.
model_name: HuggingFaceTB/SmolLM2-135M
dataset: demo_dataset
batching_strategy: padding
batch_size_training: 8
num_epochs: 2
lr: 5e-4
logging_steps: 4
generation_samples: 4
max_new_tokens: 48
use_peft: true
lora_config:
  r: 16
  lora_alpha: 32
  lora_dropout: 0
  target_modules: all-linear
