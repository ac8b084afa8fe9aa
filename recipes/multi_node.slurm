#!/bin/bash
# sbatch recipes/multi_node.slurm DATASET OUTPUT_DIR
# All nodes must find the same DATASET, and share OUTPUT_DIR. See docs/hosts.md. Not run on a cluster.
#SBATCH --job-name=finetune
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
# SIGTERM ten minutes before the limit lets the step finish and be saved. Submitting again goes on from there.
#SBATCH --signal=TERM@600
set -euo pipefail

# How long torchrun lets its workers save after that signal. torch 2.11 ignores this and allows 30 seconds. If a save
# takes longer there, the job goes on from the config's last periodic checkpoint: lower --save_steps to lose less.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

# Otherwise a torchrun that is started in place of a lost one never learns the address of rank 0, and the restart fails.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# With its default read_timeout, a torchrun that is cut off for a minute ends the whole job.
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node 8 --max-restarts 3 \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" --rdzv_endpoint "$first_node:29500" --rdzv_conf read_timeout=900 \
    -m finetune --config llama3.1-70b-full --dataset "$1" --output_dir "$2" --resume_from_checkpoint auto
