#!/usr/bin/env bash
# sbatch configs/cluster.sbatch, from a clone that every node can read.
# Under SLURM, JAX gives each task one card.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
set -euo pipefail
export XLA_PYTHON_CLIENT_MEM_FRACTION=0.92
scripts/run true  # builds the environment once
srun --kill-on-bad-exit scripts/run python scripts/launch.py configs/llama-3.1-405b-cluster.yaml
