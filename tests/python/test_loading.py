"""What `audit` says of a save, against what transformers and PEFT make of it.

`TEST_FAMILIES=all`, or a list of model types, takes other families.
"""

import contextlib
import json
import os
import random
import re
import shutil

import ckpt_audit
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

USUAL = """llama qwen2 qwen3 qwen3_moe mixtral gemma2 gemma3 gpt_oss phi3 gpt2 gpt_neox falcon opt bloom glm4 mamba
    deepseek_v3 qwen2_moe exaone t5 bart whisper bert roberta deberta-v2 modernbert vit clip wav2vec2 llava
    qwen2_5_vl"""
CHOSEN = os.environ.get("TEST_FAMILIES", USUAL)
FAMILIES = sorted(CONFIG_MAPPING) if CHOSEN == "all" else CHOSEN.split()
HEADS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC"]
SMALL = {
    r"(num|n)_(?!feat_)(\w+_)?layers?|depth|(en|de)coder_layers": 2,
    r"(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|n_group|topk_group": 2,
    r"(out_)?hidden_size|d_model|n_embd|dim|(word_)?embed_(proj_)?dim|embedding_size|pooler_hidden_size": 32,
    r"\w*intermediate_size|d_ff|\w*ffn_(dim|hidden_size)|hidden_dim|\w+_lora_rank": 48,
    r"head_dim|d_kv": 8,
    r"vocab_size": 96,
}
MOST_PARAMETERS = 30e6


@pytest.fixture(autouse=True)
def default_device():
    """Files are the same on any device."""


def shrunk(values):
    small = {}
    for key, value in values.items():
        size = next((size for pattern, size in SMALL.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = shrunk(value)
        elif type(value) is int and key.endswith(("_token_id", "_token_index")):
            small[key] = min(value, 90)
        elif key.endswith("layer_types") and isinstance(value, list):
            small[key] = [value[0], value[-1]]
        elif key == "first_k_dense_replace":
            small[key] = 1
        else:
            small[key] = min(size, value) if size and type(value) is int else value
    return small


def tiny(model_type, **changes):
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    name = next(table[model_type] for table in [*tables, modeling_auto.MODEL_MAPPING_NAMES] if model_type in table)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    config = CONFIG_MAPPING[model_type].from_dict(shrunk(CONFIG_MAPPING[model_type]().to_dict()) | changes)
    with torch.device("meta"):
        assert model_class(config).num_parameters() < MOST_PARAMETERS
    model = model_class(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.normal_(std=0.02)
    return model


def saved(model_type):
    try:
        model = tiny(model_type)
        model.save_pretrained("base")
        assert loads(type(model), "base")
    except Exception as error:
        if CHOSEN == USUAL:
            raise
        pytest.skip(f"no small model of it can be made: {error!r}")
    return model


def loads(model_class, path):
    with contextlib.suppress(RuntimeError, ValueError):
        missing = model_class.from_pretrained(path, output_loading_info=True)[1]["missing_keys"]
        return all(key.endswith("masked_spec_embed") for key in missing)
    return False


def alarms(path, **options):
    findings = ckpt_audit.check(path, **options).findings
    return [f"{it.severity} {it.rule}: {it.message}" for it in findings if it.severity != "note"]


def altered(folder, file, change):
    """A copy of a save, with each key changed or, where `change` gives None, left out."""
    shutil.rmtree("altered", ignore_errors=True)
    shutil.copytree(folder, "altered")
    tensors = {change(key): tensor for key, tensor in load_file(f"{folder}/{file}").items()}
    tensors.pop(None, None)
    save_file(tensors, f"altered/{file}", {"format": "pt"})
    return "altered"


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_save_passes_only_if_from_pretrained_finds_every_weight(model_type):
    model = saved(model_type)
    assert alarms("base") == []
    weights = {key for key, tensor in load_file("base/model.safetensors").items() if tensor.is_floating_point()}
    changes = {
        "compiled": lambda key: f"_orig_mod.{key}",
        "wrapped": lambda key: f"model.model.{key}",
        "no last layer": lambda key: None if re.search(r"\.1\.", key) else key,
    }
    for lost in random.Random(0).sample(sorted(weights), 3):
        changes[lost] = lambda key, lost=lost: None if key == lost else key
    for name, change in changes.items():
        path = altered("base", "model.safetensors", change)
        found = alarms(path)
        assert any(it.startswith("error") for it in found) != loads(type(model), path), (name, found)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_optimizer_state_is_named_as_its_parameter(model_type):
    model = saved(model_type)
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(named.values())
    for parameter in named.values():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    torch.save(optimizer.state_dict(), "base/optimizer.pt")
    assert alarms("base") == []

    # A weight's own values show which tensor it is saved as, under whatever name.
    model.save_pretrained("base")
    name, broken = random.Random(0).choice([it for it in named.items() if it[1].numel() > 1])
    optimizer.state[broken]["exp_avg"].view(-1)[0] = torch.nan
    torch.save(optimizer.state_dict(), "base/optimizer.pt")
    stored = [key for key, tensor in load_file("base/model.safetensors").items() if torch.equal(tensor, broken)]
    (found,) = alarms("base")
    assert any(key in found for key in stored or [name]), (name, found)


def adapted(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize("model_type", FAMILIES)
def test_an_adapter_passes_only_if_peft_loads_all_of_it(model_type):
    model = saved(model_type)
    linear = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    targets = sorted({name.rpartition(".")[2] for name in linear if ".1." in name} - {"out_proj", "conv1d"})
    targets = [end for end in targets if all(name in linear for name, _ in model.named_modules() if name.endswith(end))]
    if not targets:
        pytest.skip("its layers have no linear module")
    adapted(model, target_modules=targets)

    def errors(path):
        return [it for it in alarms(path, base="base") if it.startswith("error")]

    assert errors("adapter") == []
    module = min(load_file("adapter/adapter_model.safetensors")).partition(".lora_")[0]
    for change in [
        lambda key: None if key.startswith(f"{module}.") else key,
        lambda key: key.replace("base_model.model.", "base_model.model.base_model.model."),
        lambda key: key.replace(module, f"{module}_other"),
    ]:
        assert errors(altered("adapter", "adapter_model.safetensors", change))


def test_targets_that_disagree_with_the_file_are_an_error():
    adapted(saved("llama"), target_modules=["q_proj", "v_proj"])
    with open("adapter/adapter_config.json") as file:
        config = json.load(file)
    for targets in [["q_proj"], ["q_proj", "v_proj", "k_proj"]]:
        with open("adapter/adapter_config.json", "w") as file:
            json.dump(config | {"target_modules": targets}, file)
        assert any(it.startswith("error") for it in alarms("adapter", base="base")), targets


def test_an_adapter_on_fused_experts_passes():
    adapted(saved("qwen3_moe"), target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj"])
    assert not any(it.startswith("error") for it in alarms("adapter", base="base"))


def test_a_model_that_is_saved_with_its_adapter_unmerged_is_an_error():
    model = adapted(saved("llama"), target_modules=["q_proj"])
    save_file(model.base_model.model.state_dict(), "base/model.safetensors", {"format": "pt"})
    assert not loads(transformers.LlamaForCausalLM, "base")
    assert any(it.startswith("error integrity/") for it in alarms("base"))
