"""Gathers one step, and writes it as docs/captured-step.md describes."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import _recipe
from ._batch import Batch
from ._check import DISTRIBUTION
from ._folder import Draft
from ._follow.observer import Seen
from ._safetensors import is_storable
from ._subject import Subject, ranks, state_table, working_optimizer
from ._tensors import all_finite, count_non_finite, local, size_of
from ._trace import Trace

WEIGHTS = "weights.safetensors"
GRADIENTS = "gradients.safetensors"
STATE = "optimizer.safetensors"
# How many of each weight's first values are kept from after the update, for replay to be compared with.
_SAMPLE = 1 << 16
_MOST_DAMAGED = 8

Outcome = Literal["applied", "skipped", "stopped", "not-called"]


class Record:
    def __init__(self, subject: Subject, path: Path) -> None:
        self.outcome: Outcome = "not-called"
        self.non_finite_after: dict[str, int] = {}
        self.has_gradients = subject.engine is None
        self.draft = Draft(path)
        self._subject = subject
        self._groups: list[dict[str, Any]] | None = None
        self._learnt: dict[str, Any] = {}
        self._states_before: list[tuple[dict[Tensor, Any], dict[Tensor, Any]]] = []

    def keep_before_update(self, with_gradients: bool = True) -> None:
        """Takes what the optimizer is about to read."""
        self.outcome = "stopped"
        self._groups = self._describe_groups()
        tables = [state_table(optimizer) for optimizer in self._subject.optimizers]
        self._states_before = [(live, {key: dict(state) for key, state in live.items()}) for live in tables]
        for file, tensors in self._tensors().items():
            if with_gradients or file != GRADIENTS:
                self.draft.keep(file, tensors)

    def keep_after_update(self) -> None:
        self.outcome = "applied"
        weights = self._weights()
        self.non_finite_after = count_non_finite(weights.items())
        samples = {name: weight.detach().reshape(-1)[:_SAMPLE] for name, weight in weights.items()}
        self.draft.keep("updated.safetensors", samples)

    def undo_update(self) -> None:
        self._learnt["optimizer"] = _recipe.algorithm(working_optimizer(self._subject.optimizers[0]))
        for live, before in self._states_before:
            live.clear()
            live.update(before)
        for file, tensors in ((WEIGHTS, self._weights()), (STATE, self._state())):
            for name, kept in self.draft.kept(file):
                tensors[name].detach().copy_(kept)

    def observe(self, seen: Seen, trace: Trace | None = None) -> dict[str, Any]:
        return _recipe.observe(self._subject, seen, trace.autocasts if trace else ()) | self._learnt

    def publish(
        self,
        seen: Seen,
        batch: Batch,
        trace: Trace | None = None,
        *,
        recipe: dict[str, Any] | None = None,
        is_brief: bool = False,
        has_rows: bool = True,
        is_lasting: bool = True,
        **facts: Any,
    ) -> None:
        """Writes the folder. `recipe` adds to what was observed, and a brief one has no tensor but the batch."""
        draft = self.draft
        try:
            self._allow_for_scale(seen)
            losses = [loss.item() for loss in seen.losses if not loss.is_complex()]
            is_sound = not (trace and trace.has_non_finite()) and all(map(math.isfinite, losses))
            for file, tensors in self._tensors().items():
                if file not in draft:
                    draft.write(file, {} if is_brief else tensors)
            draft.write("frozen.safetensors", {} if is_brief else self._frozen(is_sound and "origin" not in facts))
            draft.write("batch.safetensors", batch.tensors())
            observed = self.observe(seen, trace)
            observed |= self._write_rows(batch if has_rows else Batch(), "exception" in facts, is_brief)
            manifest = {**self._origin(), "recipe": observed | (recipe or {}), **self._step(seen), "losses": losses}
            manifest |= {"dropped_calls": trace.dropped if trace else 0, **facts}
            draft.publish(manifest, [it.to_json() for it in trace.calls()] if trace else [], is_lasting)
        finally:
            draft.discard()

    def _allow_for_scale(self, seen: Seen) -> None:
        """A step that ends before its scaler has unscaled, as when that refuses float16 gradients, is still scaled."""
        if self.outcome == "not-called" and seen.scaler is not None and seen.loss_scale is not None:
            states = getattr(seen.scaler, "_per_optimizer_states", {})
            known = next(filter(None, (states.get(id(it)) for it in self._subject.optimizers)), None)
            if known is None or known["stage"].name == "READY":
                seen.gradient_scale = seen.loss_scale.item()
            if not all_finite(self._subject.gradients()):
                self.outcome = "skipped"

    def _trainable(self) -> dict[str, Tensor]:
        """A rank may have no part of a weight."""
        trainable = self._subject.trainable().items()
        return {name: it for name, it in trainable if is_storable(_own(it)) and (local(it).numel() or self._is_whole)}

    @property
    def _is_whole(self) -> bool:
        return not self._subject.is_sharded

    def _weights(self) -> dict[str, Tensor]:
        return {name: _own(weight) for name, weight in self._trainable().items()}

    def _state(self) -> dict[str, Tensor]:
        found = {}
        for position, weight in enumerate(self._trainable().values()):
            for key, value in self._subject.state_of(weight).items():
                if isinstance(value, (int, float)):
                    value = torch.tensor(value, dtype=torch.float64, device="cpu")
                if isinstance(value, Tensor) and is_storable(_own(value)):
                    found[f"state/{position}/{key}"] = _own(value)
        return found

    def _tensors(self) -> dict[str, dict[str, Tensor]]:
        if not self._subject.optimizers:
            return {}
        # A skipped step's gradients never reach the weights, and are meant to overflow now and then.
        has_gradients = self.has_gradients and self.outcome != "skipped"
        gradients = {name: _own(it.grad) for name, it in self._trainable().items() if it.grad is not None}
        stored = {f"gradients/{name}": it for name, it in gradients.items() if has_gradients and is_storable(it)}
        return {WEIGHTS: self._weights(), GRADIENTS: stored, STATE: self._state()}

    def _frozen(self, is_sound: bool) -> dict[str, Tensor]:
        """The small ones that rules read: norms, biases, adapters and running statistics. Then any that are damaged."""
        weights = {name: it for name, it in self._subject.frozen().items() if it.is_floating_point() and self._is_whole}
        weights = {name: it for name, it in weights.items() if is_storable(it) and not hasattr(it, "quant_state")}
        buffers = {f"buffers/{name}": it for name, it in self._subject.buffers().items() if is_storable(it)}
        kept = {name: it for name, it in weights.items() if it.ndim < 2 or "lora" in name.lower()}
        kept |= {name: it for name, it in buffers.items() if name.endswith(("running_mean", "running_var"))}
        if not is_sound:
            damaged = list(count_non_finite(weights.items()))
            damaged += [name for name in count_non_finite(buffers.items()) if buffers[name].isnan().any()]
            kept |= {name: (weights | buffers)[name] for name in damaged[:_MOST_DAMAGED]}
        return kept

    def _describe_groups(self) -> list[dict[str, Any]]:
        places = {id(weight): (at, name) for at, (name, weight) in enumerate(self._trainable().items())}
        groups = []
        for group in self._subject.groups():
            members = dict(places.pop(id(it)) for it in group["params"] if id(it) in places)
            options = {key: _option(value) for key, value in group.items() if key not in ("params", "param_names")}
            groups.append({**options, "params": list(members), "param_names": list(members.values())})
        return groups

    def _step(self, seen: Seen) -> dict[str, Any]:
        optimizer, frozen = next(iter(self._subject.optimizers), None), self._subject.frozen()
        step: dict[str, Any] = {"frozen": {"tensors": len(frozen), "bytes": sum(map(size_of, frozen.values()))}}
        is_fixed = "loss_scale" in self._subject.known
        if seen.scaler is not None and seen.loss_scale is not None and not is_fixed:
            growth = seen.scaler.get_growth_factor() if hasattr(seen.scaler, "get_growth_factor") else 2.0
            step["scaler"] = {"scale": seen.loss_scale.item(), "growth_factor": growth}
        if optimizer is not None:
            step["optimizer"] = {
                "class": f"{type(optimizer).__module__}.{type(optimizer).__qualname__}",
                "outcome": self.outcome,
                "gradient_scale": float(seen.gradient_scale),
                "norm_before_clipping": None if seen.grad_norm is None else seen.grad_norm.item(),
                "non_finite_after": self.non_finite_after,
                "param_groups": self._groups or self._describe_groups(),
            }
        return step

    def _origin(self) -> dict[str, Any]:
        writer = {"torch": str(torch.__version__)}
        with contextlib.suppress(metadata.PackageNotFoundError):
            writer[DISTRIBUTION] = metadata.version(DISTRIBUTION)
        devices = sorted({str(parameter.device) for parameter in self._subject.model.parameters()})
        rank, size = ranks()
        return {"writer": writer, "devices": devices, "rank": rank, "world_size": size} | (
            {} if self._is_whole else {"is_shard": True}
        )

    def _write_rows(self, batch: Batch, has_failed: bool, is_brief: bool) -> dict[str, Any]:
        """Writes the batch as rows with the configs that rules read them by, and returns its part of the recipe."""
        config = _config_of(self._subject.model)
        if config:
            self.draft.write_config("config.json", config)
        if not is_brief and self._is_whole and (adapter := _adapter_config_of(self._subject)):
            self.draft.write_config("adapter_config.json", adapter)
        batches = list(batch.rows(config, has_failed))
        if not batches:
            return {}
        self.draft.write_lines("rows.jsonl", (json.dumps(row) for rows in batches for row in rows))
        reduction = "step" if batch.counts_step_labels else "micro-batch"
        return {"batch_size": len(batches[0]), "order": "file", "loss_reduction": reduction}


def _own(tensor: Tensor) -> Tensor:
    """A rank's part of a tensor is flat, since its shape says nothing of the model."""
    return tensor if local(tensor) is tensor or not tensor.ndim else local(tensor).detach().reshape(-1)


def _option(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_option(item) for item in value]
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    # A schedule may leave a NumPy scalar.
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, int) else value


def _config_of(model: nn.Module) -> dict[str, Any]:
    config: Any = getattr(model, "config", None)
    if isinstance(getattr(config, "model_type", None), str) and hasattr(config, "to_dict"):
        # The saved config names the class that the weights came from, and the head may since have changed.
        models = (it for it in model.modules() if vars(it).get("config") is config and hasattr(it, "base_model_prefix"))
        return {**config.to_dict(), "architectures": [type(next(models, model)).__name__]}
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    return {"vocab_size": max(sizes)} if sizes else {}


def _adapter_config_of(subject: Subject) -> dict[str, Any] | None:
    configs = getattr(subject.model, "peft_config", None)
    if not isinstance(configs, dict) or len(configs) != 1 or not any("lora_" in name for name in subject.trainable()):
        return None
    config = next(iter(configs.values())).to_dict()
    # The live model may differ from the one of that name, as after resizing its embedding.
    return {key: getattr(value, "value", value) for key, value in config.items()} | {"base_model_name_or_path": None}
