"""The PyTorch side of the check, as a user would write it.

python reference.py DEVICE make FOLDER CONFIG    saves a random Llama with a LoRA and rows of tokens
python reference.py DEVICE train FOLDER RECIPE...  prints each recipe's losses, gradient norms and seconds
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig


def make(device: str, folder: Path, config: dict[str, Any]) -> None:
    torch.manual_seed(0)
    ids = torch.randint(3, config["vocab_size"], (2, config.pop("length")))
    with torch.device(device):
        model: Any = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    get_peft_model(model, adapter).save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))


def train(device: str, folder: Path, recipe: dict[str, str]) -> list[dict[str, float]]:
    options = {"dtype": getattr(torch, recipe["dtype"]), "attn_implementation": recipe.get("attention", "sdpa")}
    model: Any = AutoModelForCausalLM.from_pretrained(folder / "base", **options)
    model.to(device)
    if recipe["model"] == "adapter":
        model = PeftModel.from_pretrained(model, str(folder / "adapter"), is_trainable=True, torch_device=device)
    lines = (folder / "rows.jsonl").read_text().splitlines()
    ids = torch.tensor([json.loads(line)["input_ids"] for line in lines], device=device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=float(recipe["lr"]), fused=recipe.get("fused") == "true" or None)
    autocast, scale = getattr(torch, recipe.get("autocast", "bfloat16")), float(recipe.get("loss_scale", 1))
    steps = []
    for _ in range(int(recipe.get("steps", 3))):
        start = time.perf_counter()
        with torch.autocast(ids.device.type, autocast, enabled="autocast" in recipe):
            loss = model(input_ids=ids, labels=ids).loss
        (loss * scale).backward()
        gradients = [parameter.grad.div_(scale) if scale != 1 else parameter.grad for parameter in trainable]
        norm = torch.stack(torch._foreach_norm(gradients, dtype=torch.float64)).norm()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "seconds": time.perf_counter() - start})
    return steps


if __name__ == "__main__":
    device, command, folder, *rest = sys.argv[1:]
    if command == "make":
        make(device, Path(folder), json.loads(rest[0]))
        print("{}")
    else:
        recipes = [dict(setting.split("=") for setting in recipe.split()) for recipe in rest]
        print(json.dumps([train(device, Path(folder), recipe) for recipe in recipes]))
