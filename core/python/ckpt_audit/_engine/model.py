"""Loads a model with transformers, as a trainer would under some settings."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from . import uie
from .link import Link, Message, Refusal

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")
_RANDOM = ("drop", "jitter")
_CHECKPOINTED_FROM = 1e9


def stored_dtype(opened: Message) -> str:
    sizes: Counter[str] = Counter()
    for weight in opened["weights"]:
        sizes[weight["tensor"]["dtype"]] += math.prod(weight["tensor"]["shape"])
    # A quantized weight is offered as float32, and its norms and embedding show what it computes in.
    said = opened["config"].get("dtype") or opened["config"].get("torch_dtype")
    if "quantization_config" in opened["config"] and said in ("float16", "bfloat16", "float32"):
        return str(said)
    return sizes.most_common(1)[0][0] if sizes else "float32"


def load(opened: Message, link: Link, settings: Mapping[str, Any], device: torch.device) -> nn.Module:
    dtype = getattr(torch, settings["dtype"])
    if settings["loss"] == "span":
        return uie.load(opened, link, dtype).to(device)
    config = _config(opened, settings)
    kind = _class_of(config, opened, settings)
    options: dict[str, Any] = {"config": config, "dtype": dtype, "output_loading_info": True}
    options |= _quantization(config, settings, dtype, device)
    can_fuse = getattr(kind, "_supports_sdpa", False) and settings["attention"] == "sdpa"
    options["attn_implementation"] = None if can_fuse else "eager"
    if opened["is_as_saved"]:
        model, info = kind.from_pretrained(opened["folder"], local_files_only=True, use_safetensors=True, **options)
    elif hasattr(config, "quantization_config"):
        raise Refusal("the PyTorch engine opens a quantized model only as save_pretrained wrote it, in safetensors")
    else:
        weights = {it["plain_name"]: link.read(it["tensor"]) for it in opened["weights"]}
        model, info = kind.from_pretrained(None, state_dict=weights, **options)
    # A reward model starts with a new head, and an adapter may bring one.
    is_new_head = settings["loss"] == "reward" or opened["adapter"] is not None
    missing = sorted(it for it in info["missing_keys"] if not (is_new_head and it.startswith(("score", "classifier"))))
    if missing:
        raise Refusal(f"{kind.__name__} finds no {missing[0]} among the weights, and would train a random one")
    if "quantization_config" not in options and not getattr(model, "is_quantized", False):
        model.to(device)
    if model.supports_gradient_checkpointing and model.num_parameters() > _CHECKPOINTED_FROM:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def without_dropout(model: nn.Module) -> None:
    """Two runs can be compared only if neither draws random numbers. It stays in training mode."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for holder in (module, vars(module).get("config")):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if type(value) is float and any(word in name for word in _RANDOM):
                    vars(holder)[name] = 0.0


def _config(opened: Message, settings: Mapping[str, Any]) -> Any:
    said, trusts = opened["config"], opened["trusts_remote_code"]
    if said.get("model_type") not in transformers.CONFIG_MAPPING:
        name = said.get("model_type", "a config with no model_type")
        if "auto_map" not in said:
            raise Refusal(f"transformers {transformers.__version__} does not know {name}; a later one may")
        if not trusts:
            raise Refusal(f"{name} comes with code of its own; read it, and add --trust-remote-code to run it")
    if (folder := opened["folder"]) is None:
        config = transformers.CONFIG_MAPPING[said["model_type"]].from_dict(dict(said))
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts, local_files_only=True)
    if settings["loss"] == "reward":
        config.num_labels = 1
    if opened["pad"] is not None and "Classification" in str(config.architectures) or settings["loss"] == "reward":
        config.pad_token_id = next(
            (it for it in (getattr(config, "pad_token_id", None), opened["pad"]) if it is not None), 0
        )
    return config


def _class_of(config: Any, opened: Message, settings: Mapping[str, Any]) -> Any:
    adapter = (opened["adapter"] or {}).get("config") or {}
    is_classifier = settings["loss"] == "reward" or adapter.get("task_type") == "SEQ_CLS"
    names = ("AutoModelForSequenceClassification",) if is_classifier else _AUTO_CLASSES
    own = getattr(config, "auto_map", {}) if opened["trusts_remote_code"] else {}
    if (place := next((own[name] for name in (*names, "AutoModel") if name in own), None)) is not None:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(place, opened["folder"])
    named: Any = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    if is_model and not is_classifier and any(word in named.__name__ for word in ("For", "LMHead")):
        return named
    for mapping in (getattr(transformers, name)._model_mapping for name in names if hasattr(transformers, name)):
        if type(config) in mapping:
            return mapping[type(config)]
    raise Refusal(f"transformers has no language model or classifier of the type {config.model_type}")


def _quantization(config: Any, settings: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    kind = settings.get("quantize", "none")
    if hasattr(config, "quantization_config"):
        if settings.get("is_reference") and "bnb_4bit_compute_dtype" in config.quantization_config:
            config.quantization_config["bnb_4bit_compute_dtype"] = "float32"
        return {"device_map": {"": device}}
    if kind == "none":
        return {}
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_compute_dtype": dtype}
    options = {"load_in_8bit": True} if kind == "int8" else four_bits
    return {"quantization_config": transformers.BitsAndBytesConfig(**options), "device_map": {"": device}}
