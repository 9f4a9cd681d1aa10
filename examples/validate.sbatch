#!/usr/bin/env bash
# Validates a checkpoint against a trace, some layers in each task of an array. Task N writes parts/N.json.
#   sbatch --array=0-7 validate.sbatch CHECKPOINT TRACE LAYERS [FLAGS OF VALIDATE]
#   sbatch --array=3 validate.sbatch ...    # the same arguments, in the same folder: repeats task 3 alone
#SBATCH --job-name=dsconform --cpus-per-task=16 --mem=32G --time=04:00:00 --requeue
set -euo pipefail
checkpoint=$1 trace=$2 layers=$3
id=$SLURM_ARRAY_TASK_ID
lowest=$SLURM_ARRAY_TASK_MIN
highest=${SLURM_ARRAY_TASK_MAX:-$((lowest + SLURM_ARRAY_TASK_COUNT - 1))}

# Changes when a file of the checkpoint or of the trace does. A hub id has no files here.
stamp=$({
  [ ! -e "$checkpoint" ] || find -L "$checkpoint" -maxdepth 1 \( -name '*.safetensors' -o -name '*.json' \) -printf '%p %s %C@\n'
  find -L "$trace" -type f -printf '%p %s %C@\n' || true
} | sort | cksum)
arguments=$(printf '%s\0' "$@" | cksum)

# Slurm tells a resubmitted task only about its own, smaller array, so the first array's range is kept in parts/plan.
mkdir -p parts
{
  flock 9
  IFS=: read -r known_lowest known_highest known_arguments known_stamp <parts/plan || true
  if [ "$known_arguments" = "$arguments" ] && ((known_lowest <= lowest && highest <= known_highest)); then
    lowest=$known_lowest highest=$known_highest
  elif ((lowest > 1)); then
    echo "No array with these arguments and task $id has run in this folder. A new one starts at 0 or 1." >&2
    exit 2
  fi
  # The parts of another split, or of files that have changed since, must not complete this validation.
  plan=$lowest:$highest:$arguments:$stamp
  if [ "$plan" != "$known_lowest:$known_highest:$known_arguments:$known_stamp" ]; then
    rm -f parts/[0-9]*.json
    echo "$plan" >parts/plan
  fi
} 9>>parts/plan

tasks=$((highest - lowest + 1))
first=$(((id - lowest) * layers / tasks))
end=$(((id - lowest + 1) * layers / tasks))
[ "$first" -lt "$end" ] || exit 0

export RAYON_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
exec dsconform validate "$checkpoint" --golden "$trace" --layers "$first..$end" "${@:4}" --json >"parts/$id.json"
