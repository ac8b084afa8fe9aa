# A LoRA adapter for SmolVLM-256M, on rows with images. Give --dataset. Runs on a laptop's CPU.
model_name: HuggingFaceTB/SmolVLM-256M-Instruct
batching_strategy: padding
split_images: false
batch_size_training: 4
num_epochs: 1
lr: 5e-4
logging_steps: 4
max_new_tokens: 24
use_peft: true
lora_config:
  r: 8
  lora_dropout: 0
  # Only the language model has these, so no backward pass goes through the vision tower.
  target_modules: o_proj,gate_proj,up_proj,down_proj
