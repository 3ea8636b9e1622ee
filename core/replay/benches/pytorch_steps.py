"""The PyTorch script that replay is timed against: AdamW steps in float32 on one batch.

python pytorch_steps.py MODEL ROWS.jsonl STEPS
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def main(folder: str, rows: str, steps: str) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    losses = []
    for _ in range(int(steps)):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
