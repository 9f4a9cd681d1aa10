#!/usr/bin/env bash
# Validates a checkpoint against a trace, some layers in each task of an array:
#   sbatch --array=0-7 validate.sbatch CHECKPOINT TRACE LAYERS
#SBATCH --job-name=dsconform --cpus-per-task=16 --mem=32G --time=04:00:00 --requeue
set -euo pipefail
checkpoint=$1 trace=$2 layers=$3

task=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))
first=$((task * layers / SLURM_ARRAY_TASK_COUNT))
end=$(((task + 1) * layers / SLURM_ARRAY_TASK_COUNT))
[ "$first" -lt "$end" ] || exit 0

export RAYON_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
mkdir -p parts
dsconform validate "$checkpoint" --golden "$trace" --layers "$first..$end" --json >"parts/$task.json"
