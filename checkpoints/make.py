"""Writes the samples in this folder with real PyTorch, transformers and PEFT.

pip install torch transformers peft accelerate
python checkpoints/make.py
"""

import argparse
import collections
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

PAIRS = [
    (f"What colour is the {thing} in the {place}?", f" The {thing} is {colour}.")
    for place in ("garden", "kitchen")
    for thing, colour in (("door", "red"), ("cup", "blue"), ("cat", "grey"), ("leaf", "green"))
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
Point = collections.namedtuple("Point", "x y")


class Holder:
    """A class that no reader knows."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.itself = self


def write_rows(path: str, rows: list[dict[str, Any]]) -> None:
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=96, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([prompt + answer + "\nuser assistant" for prompt, answer in PAIRS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_llama() -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"vocab_size": 96, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    tokens: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes, **tokens))


def tokenize(tokenizer: Any) -> list[dict[str, Any]]:
    rows = []
    for prompt, answer in PAIRS:
        ids = [*tokenizer(prompt + answer).input_ids, tokenizer.eos_token_id]
        masked = len(tokenizer(prompt).input_ids)
        rows.append({"input_ids": ids, "labels": [-100] * masked + ids[masked:]})
    return rows


def train(model: Any, rows: list[dict[str, Any]], folder: str, optim: str) -> None:
    """Keeps the last checkpoint of a three-step Trainer run."""
    with tempfile.TemporaryDirectory(dir=".", prefix="run") as output:
        arguments = TrainingArguments(
            output_dir=os.path.relpath(output),
            max_steps=3,
            per_device_train_batch_size=1,
            learning_rate=1e-3,
            logging_steps=1,
            optim=optim,
            use_cpu=True,
            disable_tqdm=True,
        )
        Trainer(model=model, args=arguments, train_dataset=rows).train()
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(Path(output, "checkpoint-3"), folder, ignore=shutil.ignore_patterns("rng_state*", "README*"))


def make_failures() -> None:
    tokenizer = make_tokenizer()
    rows = tokenize(tokenizer)
    make_llama().save_pretrained("tiny-llama")
    tokenizer.save_pretrained("tiny-llama")
    write_rows("train.jsonl", rows)
    train(make_llama(), rows, "healthy-run", "adamw_torch_fused")
    train(make_llama().half(), rows, "half-adamw/checkpoint-3", "adamw_torch")
    lora = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    train(get_peft_model(LlamaForCausalLM.from_pretrained("tiny-llama"), lora), rows, "lora-run", "adamw_torch_fused")

    # A float32 projection feeds a float16 language model whose LoRA was left in float16.
    language = get_peft_model(make_llama().half(), lora, autocast_adapter_dtype=False)
    stage = nn.ModuleDict({"llama_proj": nn.Linear(8, 16), "llama_model": language})
    trainable = {name: parameter for name, parameter in stage.named_parameters() if parameter.requires_grad}
    Path("half-lora").mkdir(exist_ok=True)
    torch.save({name: parameter.detach().clone() for name, parameter in trainable.items()}, "half-lora/start.pth")
    optimizer = torch.optim.AdamW(trainable.values(), lr=2.5e-7)
    labels = torch.tensor([rows[0]["input_ids"]])
    frames = stage["llama_proj"](torch.randn(1, labels.shape[1], 8))
    language(inputs_embeds=frames.half(), labels=labels).loss.backward()
    optimizer.step()
    weights = {name: parameter.detach() for name, parameter in trainable.items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), "scaler": {}}, "half-lora/after-one-step.pth")

    # LoRA is frozen by mistake, so saving what trains saves only the value head.
    make_llama().half().save_pretrained("int8-ppo/base")
    lora.save_pretrained("int8-ppo/adapter")
    head = nn.Linear(16, 1).state_dict(prefix="v_head.summary.")
    save_file(head, "int8-ppo/adapter/adapter_model.safetensors")

    votes = [{"prompt": p, "completion": a, "label": index < 4} for index, (p, a) in enumerate(PAIRS)]
    write_rows("kto/train.jsonl", votes)


def make_broken() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 8)).square().mean().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "best_loss": torch.tensor(torch.inf)}
    torch.save(state, "healthy.pth")
    torch.save(model, "formats/module.pt")
    model.state_dict()["3.weight"][2, 11] = torch.nan
    torch.save(state, "broken.pth")


def statistics(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.double()
    finite = values[values.isfinite()]
    figures = [finite.min(), finite.max(), finite.mean(), finite.square().mean().sqrt()] if finite.numel() else []
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "nan": int(values.isnan().sum()),
        "inf": int(values.isinf().sum()),
        "zeros": int((values == 0).sum()),
        **dict(zip(("min", "max", "mean", "rms"), map(float, figures), strict=False)),
    }


def make_formats() -> None:
    """One set of tensors in every container, with PyTorch's own statistics of them in expected.jsonl."""
    torch.manual_seed(0)
    values = torch.randn(203)
    values[[0, 70, 150, 202]] = torch.tensor([torch.nan, torch.inf, 0, -torch.inf])
    dtypes = {name: values.to(getattr(torch, name)) for name in ("float16", "bfloat16", "float32", "float64")}
    for name in ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"):
        dtypes[name] = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    for name in ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        dtypes[name] = torch.randint(0 if name[0] == "u" else -3, 100, (3, 5)).to(getattr(torch, name))
    dtypes |= {"complex64": torch.complex(values, values.nan_to_num(1, 2, 3).flip(0)), "empty": torch.zeros(0, 4)}
    wide = {name: dtypes["complex64"].to(getattr(torch, name)) for name in ("complex32", "complex128")}
    grid = torch.randn(12, 10)
    grid[0, 0] = torch.nan
    views = {
        "whole": grid,
        "tail": grid[1:],
        "transposed": grid.T,
        "strided": grid[::2, 1::3],
        "expanded": grid[0].expand(4, 10),
        "windows": grid[:2].unfold(1, 4, 2),
        "scalar": grid[5, 5],
    }
    arrays = {"c": grid.numpy(), "fortran": np.asfortranarray(grid.numpy()), "big": grid.numpy().astype(">f8")}
    others = {"held": Holder(grid), "point": Point(grid[3], 2), "args": argparse.Namespace(rate=np.float32(0.5))}
    nested = {"views": views, "arrays": arrays, "list": [(nn.Parameter(grid[2].clone()),)], **others}
    named = {
        **{f"views/{name}": view for name, view in views.items()},
        **{f"arrays/{name}": torch.tensor(array.astype(array.dtype.name)) for name, array in arrays.items()},
        **{"list/0/0": grid[2], "held/tensor": grid, "point/0": grid[3]},
    }

    expected: dict[str, dict[str, torch.Tensor]] = {"dtypes.pth": dtypes | wide, "dtypes.safetensors": dtypes}
    torch.save(dtypes | wide, "formats/dtypes.pth")
    save_file(dtypes, "formats/dtypes.safetensors")
    for protocol in (2, 3, 4, 5):
        torch.save(nested, f"formats/protocol-{protocol}.pth", pickle_protocol=protocol)
    torch.save(nested, "formats/legacy.pth", _use_new_zipfile_serialization=False)
    Path("formats/plain.pkl").write_bytes(pickle.dumps(nested))
    expected |= dict.fromkeys([*(f"protocol-{n}.pth" for n in (2, 3, 4, 5)), "legacy.pth", "plain.pkl"], named)
    expected["module.pt"] = torch.load("formats/module.pt", weights_only=False).state_dict()
    lines = [{"file": file, "name": name, **statistics(t)} for file, its in expected.items() for name, t in its.items()]
    write_rows("formats/expected.jsonl", lines)


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    Path("formats").mkdir(exist_ok=True)
    make_broken()
    make_formats()
    make_failures()
