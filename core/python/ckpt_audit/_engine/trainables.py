"""What trains: the adapter, made or loaded by PEFT, and the optimizer with its saved state."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .keys import Keys
from .link import Link, Message, Refusal

_WRAPPING = re.compile(r"^(base_model\.model\.)|\.default(?=\.|$)|\.modules_to_save(?=\.)|\.base_layer(?=\.)")
# With these, PEFT would import a module that the file names.
_NOT_FROM_FILES = ("megatron_config", "megatron_core", "auto_mapping", "base_model_name_or_path", "revision")
_SPARING = ("transformers", "trl", "axolotl", "llama-factory", "openrlhf", "ms-swift", "videochat2")
_OF_TORCH = {it.lower(): it for it in "AdamW Adam SGD Adagrad Adadelta Adamax NAdam RAdam RMSprop".split()}
_OF_BITSANDBYTES = {"adamw-8bit": "AdamW8bit", "adamw-32bit": "AdamW32bit", "lion": "Lion", "lamb": "LAMB"}


def plain_name(name: str) -> str:
    return _WRAPPING.sub("", name)


def is_planned(opened: Message, settings: Mapping[str, Any]) -> bool:
    return opened["adapter"] is None and ("lora_r" in settings or "lora_targets" in settings)


def adapt(model: nn.Module, opened: Message, link: Link, settings: Mapping[str, Any], keys: Keys) -> nn.Module:
    saved = opened["adapter"]
    if saved is None and not is_planned(opened, settings):
        left_out = {it["plain_name"] for it in opened["weights"] if it["is_left_out"]}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in left_out)
        return model
    weights = {plain_name(it["name"]): link.read(it["tensor"]) for it in saved["weights"]} if saved else {}
    if not saved or saved["config"] or any("lora_" in name for name in weights):
        model = _with_adapter(model, saved["config"] if saved else None, weights, settings, keys)
    else:
        model.requires_grad_(False)
    own = {plain_name(name): it for name, it in model.named_parameters() if ".original_module." not in name}
    for name, values in weights.items():
        # PEFT saves DoRA's magnitude without its last word.
        parameter = next((it for key in (name, f"{name}.weight") if (it := find(own, key)) is not None), None)
        if parameter is None or parameter.shape != values.shape:
            raise Refusal(f"the model has no place for the adapter's {name}")
        parameter.data = values.to(parameter.device)
        parameter.requires_grad_(parameter.requires_grad or not saved["config"])
    return model


def _with_adapter(
    model: nn.Module, saved: Message | None, weights: dict[str, Tensor], settings: Mapping[str, Any], keys: Keys
) -> nn.Module:
    import peft

    names = {
        "r": "lora_r",
        "lora_alpha": "lora_alpha",
        "use_rslora": "lora_rslora",
        "modules_to_save": "modules_to_save",
    }
    options = {name: settings[key] for name, key in names.items() if key in settings}
    if saved:
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[saved.get("peft_type", "LORA")]
        known = {it.name for it in dataclasses.fields(kind) if it.init} - {*_NOT_FROM_FILES}
        options = {key: value for key, value in (saved | options).items() if key in known} | {"inference_mode": False}
    else:
        kind, targets = peft.LoraConfig, settings.get("lora_targets")
        halves = {name.partition(".lora_A")[0]: it for name, it in weights.items() if ".lora_A" in name}
        if halves:
            targets, options["r"] = list(halves), len(next(iter(halves.values())))
        is_pattern = targets and len(targets) == 1 and re.search(r"[*|\\]|^all(-linear)?$", targets[0])
        pattern = "all-linear" if targets == ["all"] else targets and targets[0]
        options |= {"target_modules": pattern if is_pattern else targets, **keys.adapter}
        options |= {"use_dora": True} if settings.get("lora_dora") else {}
        options["task_type"] = "SEQ_CLS" if "Classification" in type(model).__name__ else None
    torch.manual_seed(0)
    return peft.get_peft_model(model, kind(**options))


def find(parameters: Mapping[str, Tensor], name: str) -> Tensor | None:
    """transformers renames some families' weights as it loads them, and keeps the ends of the names."""
    if name in parameters:
        return parameters[name]
    words = name.split(".")
    for start in range(len(words) - 1):
        ending = "." + ".".join(words[start:])
        if found := [it for key, it in parameters.items() if f".{key}".endswith(ending)]:
            return found[0] if len(found) == 1 else None
    return None


def optimizer_for(
    model: nn.Module, opened: Message, link: Link, settings: Mapping[str, Any], keys: Keys
) -> tuple[Optimizer, list[str]]:
    """With what there is to say of its saved state."""
    trained = {plain_name(name): it for name, it in model.named_parameters() if it.requires_grad}
    if not trained:
        raise Refusal("no weight of the model can train; add an adapter with --set lora_r=8")
    weights = [it for it in (opened["adapter"] or opened)["weights"] if it["first_moment"] or it["decays"] is not None]
    places = [(find(trained, plain_name(it["plain_name"])), it) for it in weights]
    saved = {own: it for own, it in places if own is not None and list(own.shape) == it["tensor"]["shape"]}
    groups: dict[tuple[bool, float], list[Tensor]] = {}
    for parameter in trained.values():
        known = saved.get(parameter, {})
        decays = parameter.ndim > 1 or settings.get("framework") not in _SPARING
        decays = decays if known.get("decays") is None else known["decays"]
        groups.setdefault((decays, known.get("rate_share") or 1.0), []).append(parameter)
    listed = [
        {"params": members, "lr": settings["lr"] * share, "weight_decay": settings["weight_decay"] * decays}
        for (decays, share), members in groups.items()
    ]
    optimizer = _make(settings["optimizer"], listed, {**settings, **keys.optimizer})

    moments = {"adamw": ("exp_avg", "exp_avg_sq"), "adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}
    names = () if settings.get("amsgrad") else moments.get(settings["optimizer"], ())
    for parameter, known in saved.items():
        stored = [it for it in (known["first_moment"], known["second_moment"]) if it]
        if names and len(stored) == len(names):
            dtype = torch.float32 if settings.get("master_weights") else parameter.dtype
            state = {name: link.read(it, dtype).to(parameter.device) for name, it in zip(names, stored, strict=True)}
            step = torch.tensor(float(known["step"]), device=parameter.device if settings.get("fused") else "cpu")
            optimizer.state[parameter] = state | {"step": step}
    has_state = sum(bool(it["first_moment"]) for it in weights)
    return optimizer, [f"the saved state of {has_state - len(optimizer.state)} weights"] * (
        has_state > len(optimizer.state)
    )


def _make(name: str, groups: list[dict[str, Any]], given: Mapping[str, Any]) -> Optimizer:
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=given["lr"], scale_parameter=False, relative_step=False)
    if name in _OF_BITSANDBYTES:
        import bitsandbytes

        kind = getattr(bitsandbytes.optim, _OF_BITSANDBYTES[name])
    elif name in _OF_TORCH:
        kind = getattr(torch.optim, _OF_TORCH[name])
    else:
        raise Refusal(f"the PyTorch engine does not implement the optimizer {name}; try --set optimizer=adamw")
    options = {key: given[key] for key in inspect.signature(kind).parameters if given.get(key) not in (None, False)}
    return kind(groups, **options | ({"betas": tuple(options["betas"])} if "betas" in options else {}))
