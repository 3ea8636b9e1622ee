"""Replay's targets, on random models with the shapes of real ones. Times are of whole processes."""

import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from machine import Machine, Result, judged
from replays import HEADS, SMALL, replay_recipe, step_differences

# Llama 3.2 1B, and Llama 2 7B.
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
    "length": 256,
}
SEVEN_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32_000,
    "length": 2048,
}
FURTHER_STEPS = 5


def make(machine: Machine, name: str, config: dict[str, Any]) -> Path:
    folder = machine.scratch / name
    assert machine.pytorch("make", folder, json.dumps(SMALL | HEADS if machine.rehearses else config)).report == {}
    return folder


def search(machine: Machine) -> Iterator[Result]:
    folder = make(machine, "1b", BILLION)
    ran = replay_recipe(machine, folder, "model=base dtype=float16 lr=3e-5 steps=1")
    shutil.rmtree(folder)
    verdicts = [fix["verdict"] for fix in ran.report["fixes"]]
    yield judged("1B search", [f"its verdicts are {verdicts}"] * (verdicts[-1:] != ["confirmed"]), "it found a fix")
    detail = f"{len(verdicts)} fixes in {ran.seconds:.1f} s on {machine.device.name}"
    yield machine.against_target("1B search, under 15 s", ran.seconds < 15, detail)


def lora(machine: Machine) -> Iterator[Result]:
    """The longer run of each goes first, so that the timed single step pays for no cold cache."""
    folder, recipe = make(machine, "7b", SEVEN_BILLION), "model=adapter dtype=bfloat16 lr=1e-4 steps="
    longer, single = f"{recipe}{1 + FURTHER_STEPS}", f"{recipe}1"
    their_longer, their_memory = machine.device.most_memory(lambda: machine.pytorch("train", folder, longer))
    theirs = machine.pytorch("train", folder, single)
    own_longer = replay_recipe(machine, folder, longer)
    own = replay_recipe(machine, folder, single)
    # Apart from the timed runs, as asking for the free memory takes a lock in the driver.
    _, own_memory = machine.device.most_memory(lambda: replay_recipe(machine, folder, f"{recipe}2"))
    shutil.rmtree(folder)

    faults = list(step_differences(own_longer.report["baseline"], their_longer.report[0]))
    yield judged("7B LoRA against PyTorch", faults, "losses and gradient norms agree")
    detail = f"{own.seconds:.1f} s, and {theirs.seconds:.1f} s in PyTorch, on {machine.device.name}"
    yield machine.against_target("7B LoRA step, a third of the time", own.seconds <= theirs.seconds / 3, detail)
    detail = f"{own_memory / 2**30:.1f} GiB, and {their_memory / 2**30:.1f} GiB in PyTorch"
    yield machine.against_target("7B LoRA step, less memory", own_memory < their_memory, detail)
    own_step = (own_longer.seconds - own.seconds) / FURTHER_STEPS
    their_step = statistics.median(step["seconds"] for step in their_longer.report[0][1:])
    detail = f"{own_step:.2f} s, and {their_step:.2f} s in PyTorch"
    yield machine.against_target("7B LoRA, each further step within 3x", own_step <= 3 * their_step, detail)
