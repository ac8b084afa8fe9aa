# Reinforcement learning from a reward, with LoRA. Give --model_name, --dataset and --reward.
objective: grpo
use_peft: true
lora_config:
  r: 16
  lora_alpha: 32
  lora_dropout: 0
  target_modules: all-linear
batch_size_training: 4
num_generations: 8
max_new_tokens: 256
num_epochs: 1
lr: 2.0e-5
lr_scheduler: constant
gradient_clipping: true
save_steps: 50
keep_checkpoints: 2
