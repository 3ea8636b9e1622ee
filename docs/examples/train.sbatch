#!/bin/bash
#SBATCH --job-name=fine-tune
#SBATCH --gres=gpu:1
#SBATCH --requeue
set -euo pipefail

# Stop here, in seconds, if the model, the launch script or the data would give NaN.
audit model --config train.sh --data train.jsonl

# A requeued job carries on from the last healthy save, and stops if there are saves and none is healthy.
resume=()
if compgen -G 'out/checkpoint-*' > /dev/null; then
    # Exit code 1 says only that some save is damaged.
    audit out --config train.sh --data train.jsonl --format json > saves.json || [ $? = 1 ]
    save=$(python3 -c 'import json; print(json.load(open("saves.json"))["timelines"][0]["resume_from"] or "")')
    [ -n "$save" ] || { echo "No save is healthy; see saves.json" >&2; exit 1; }
    resume=(--resume_from_checkpoint "$save")
fi

srun bash train.sh "${resume[@]}"
