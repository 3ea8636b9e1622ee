"""The defaults and the family table that `audit` holds, against the installed transformers, TRL and PEFT."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import transformers
import trl
from ckpt_audit._check import find_binary

ROOT = Path(__file__).parents[2]
NAMES = {
    "lr": "learning_rate",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
    "batch_size": "per_device_train_batch_size",
    "max_length": "max_length",
}


def report(name, text):
    Path(name).write_text(text)
    command = [find_binary(), ROOT / "checkpoints/tiny-llama", "--config", name, "--format=json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def recipe(name, text):
    return {entry["key"]: entry["value"] for entry in report(name, text)["checkpoints"][0]["recipe"]}


def defaults(config_class):
    fields = dataclasses.fields(config_class)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


CONFIGS = [transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.GRPOConfig]
CONFIGS += [trl.RLOOConfig, trl.RewardConfig]


@pytest.mark.parametrize("config_class", CONFIGS)
def test_a_trainers_defaults(config_class):
    found = recipe("a.py", f"arguments = {config_class.__name__}(output_dir='out', per_device_eval_batch_size=1)")
    wanted = defaults(config_class)
    assert {key: found.get(key) for key in NAMES} == {key: wanted.get(name) for key, name in NAMES.items()}
    assert (found["optimizer"], found["fused"], wanted["optim"]) == ("adamw", True, "adamw_torch_fused")
    if config_class in (trl.DPOConfig, trl.KTOConfig):
        assert found["beta"] == wanted["beta"]
    if "truncation_mode" in wanted:
        assert found.get("long_rows", "keep-start") == wanted["truncation_mode"].replace("_", "-")


def test_the_defaults_of_trls_command_line():
    found, wanted = recipe("a.sh", "trl sft --use_peft"), defaults(trl.ModelConfig)
    assert all(found[key] == wanted[key] for key in ("dtype", "lora_r", "lora_alpha"))
    assert (found["autocast"], trl.SFTConfig(use_cpu=True).bf16) == ("bfloat16", True)


def test_the_defaults_of_peft():
    found, wanted = recipe("a.py", "adapter = LoraConfig()"), peft.LoraConfig()
    assert (found["lora_r"], found["lora_alpha"]) == (wanted.r, wanted.lora_alpha)


@pytest.mark.parametrize("config_class", [*CONFIGS[:4], trl.ModelConfig])
def test_every_key_is_known(config_class):
    plain = {key: it for key, it in defaults(config_class).items() if type(it) in (bool, int, float, str)}
    skipped = report("a.json", json.dumps(plain | {"learning_rate": 1e-5}))["skipped"]
    assert [it["reason"] for it in skipped if "unknown key" in it["reason"]] == []


def test_the_family_table_is_what_transformers_gives():
    families = ["legacy", "llama", "qwen3_moe", "gemma3", "t5", "vit"]
    subprocess.run([sys.executable, ROOT / "core/models/families/generate.py", "--check", *families], check=True)
