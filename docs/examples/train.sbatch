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
    # A fault in one save fails the check, and is no reason to give up the others.
    audit out --latest --config train.sh --data train.jsonl --format json > saves.json || true
    save=$(python3 -c 'import json
runs = [run for run in json.load(open("saves.json"))["timelines"] if run["path"] == "out"]
print(runs and runs[0]["resume_from"] or "")')
    [ -n "$save" ] || { echo "No save is healthy; see saves.json" >&2; exit 1; }
    resume=(--resume_from_checkpoint "$save")
fi

srun bash train.sh "${resume[@]}"
