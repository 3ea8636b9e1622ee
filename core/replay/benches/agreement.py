"""Trains a real model in PyTorch under the usual cures for float16 AdamW, and prints replay's figures beside it.

python core/replay/benches/agreement.py target/release/audit PATH/TO/MODEL [FIX...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from measure import replay
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "The loss is finite on the first step and then turns into NaN for good."
STEPS = 3
BASELINE = "dtype=float16 lr=3e-5 attention=eager"
FIXES = [
    "dtype=float32",
    "dtype=float16",
    "eps=1e-6",
    "eps=1e-4",
    "dtype=bfloat16",
    "dtype=float32 autocast=bfloat16",
    "dtype=float32 autocast=float16 loss_scale=1024",
]


def train(folder: str, ids: torch.Tensor, fix: str) -> tuple[list[float], list[torch.Tensor]]:
    """The losses, and the first update."""
    recipe = dict(setting.split("=") for setting in f"{BASELINE} {fix}".split())
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=recipe["dtype"], attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(recipe["lr"]), eps=float(recipe.get("eps", 1e-8)))
    update, scale, losses = [-p.detach().float() for p in model.parameters()], float(recipe.get("loss_scale", 1)), []
    for step in range(STEPS):
        with torch.autocast("cpu", getattr(torch, recipe.get("autocast", "bfloat16")), enabled="autocast" in recipe):
            loss = model(input_ids=ids, labels=ids).loss
        (loss * scale).backward()
        for parameter in model.parameters():
            parameter.grad /= scale
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 0:
            update = [moved + p.detach() for moved, p in zip(update, model.parameters(), strict=True)]
    return losses, update


def dot(one: list[torch.Tensor], other: list[torch.Tensor]) -> float:
    return sum((a.double() * b).sum().item() for a, b in zip(one, other, strict=True))


def show(name: str, losses: list[Any], ratio: float | None, cosine: float | None, verdict: str = "") -> None:
    figures = f"ratio {ratio or float('nan'):7.2f}  cosine {cosine or float('nan'):.2f}"
    print(f"  {name:8}", *(f"{float(loss):8.4f}" for loss in losses), figures, verdict, flush=True)


def main(audit: str, model: str, *chosen: str) -> None:
    ids = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    reference = None
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "row.jsonl")
        rows.write_text(json.dumps({"input_ids": ids[0].tolist()}))
        for fix in [FIXES[0], *chosen] if chosen else FIXES:
            print(fix)
            losses, update = train(model, ids, fix)
            reference = reference or update
            own, wanted = dot(update, update) ** 0.5, dot(reference, reference) ** 0.5
            show("PyTorch", losses, own / wanted, dot(update, reference) / (own * wanted))
            run = replay(audit, model, rows, STEPS, BASELINE, fix).output["fixes"][0]
            losses = [step["loss"] for step in run["steps"]]
            show("replay", losses, run["update_ratio"], run["update_cosine"], run["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
