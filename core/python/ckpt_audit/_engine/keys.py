"""The keys of a run's configs that native replay refuses, sorted by the library that takes them."""

from __future__ import annotations

import ast
import contextlib
from dataclasses import dataclass, field
from typing import Any

from .link import Message, Refusal

_OF_LOSS = set(
    "loss_type label_smoothing loss_weights use_weighting f_divergence_type ld_alpha "
    "desirable_weight undesirable_weight center_rewards_coefficient".split()
)
_OF_ADAPTER = set(
    "use_dora lora_bias init_lora_weights rank_pattern alpha_pattern layers_to_transform exclude_modules bias "
    "target_parameters trainable_token_indices".split()
)
_OF_OPTIMIZER = {"dampening", "maximize"}
# The recipe's `loss` and the model's class say the same.
_SAID_ELSEWHERE = {"__class__", "task_type", "lora_task_type", "ipo", "ipo_enable", "reward_model"}


@dataclass
class Keys:
    loss: dict[str, Any] = field(default_factory=dict)
    adapter: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(opened: Message) -> Keys:
        keys, refused = Keys(), []
        saved = (opened["adapter"] or {}).get("config") or {}
        for key, value, spelled in opened["keys"]:
            name = key.rpartition(".")[2].removeprefix("dpo_").removeprefix("peft_")
            tables = [(_OF_LOSS, keys.loss), (_OF_ADAPTER, keys.adapter), (_OF_OPTIMIZER, keys.optimizer)]
            if key.partition(".")[0] in saved or name in _SAID_ELSEWHERE:
                continue
            if (table := next((table for names, table in tables if name in names), None)) is not None:
                table[name] = _typed(value)
            else:
                refused.append(spelled)
        if refused:
            raise Refusal(f"the PyTorch engine does not implement {', '.join(refused)}")
        return keys


def _typed(value: Any) -> Any:
    """A shell script has only text."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    with contextlib.suppress(ValueError, SyntaxError):
        return (
            ast.literal_eval({"true": "True", "false": "False"}.get(value, value)) if isinstance(value, str) else value
        )
    return value
