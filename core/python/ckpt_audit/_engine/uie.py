"""PaddleNLP's UIE in PyTorch, under Paddle's names and with its weights' layout. transformers has no such head."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .batches import Padding
from .link import Link, Message, Refusal

_MASKED = -1e4
_EPS = 1e-12


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(inputs, outputs)), nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class Layer(nn.Module):
    def __init__(self, hidden: int, inner: int, heads: int) -> None:
        super().__init__()
        self.self_attn = nn.ModuleDict({f"{name}_proj": Linear(hidden, hidden) for name in ("q", "k", "v", "out")})
        self.linear1, self.linear2 = Linear(hidden, inner), Linear(inner, hidden)
        self.norm1, self.norm2 = nn.LayerNorm(hidden, _EPS), nn.LayerNorm(hidden, _EPS)
        self.heads = heads

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (self.self_attn[f"{name}_proj"](x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for name in "qkv")
        weights = ((q * q.shape[-1] ** -0.5) @ k.mT + mask).softmax(-1)
        x = self.norm1(x + self.self_attn["out_proj"]((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.linear2(F.gelu(self.linear1(x))))


class Uie(nn.Module):
    def __init__(self, config: Message, shapes: dict[str, list[int]]) -> None:
        super().__init__()
        self.config: Any = SimpleNamespace(**config)
        self._pad, self._task = config.get("pad_token_id") or 0, config.get("task_id") or 0
        kinds = ["word", "position", "token_type"] + ["task_type"] * bool(config.get("use_task_id"))
        found = {f"{it}_embeddings": shapes.get(f"ernie.embeddings.{it}_embeddings.weight") for it in kinds}
        tables = {name: nn.Embedding(*shape) for name, shape in found.items() if shape}
        sizes = [shape for name, shape in shapes.items() if name.endswith("linear1.weight")]
        hidden = sizes[0][0]
        # PaddleNLP saves a config without the values that are its defaults.
        layers = [Layer(hidden, inner, config.get("num_attention_heads", 12)) for _, inner in sizes]
        embeddings = nn.ModuleDict({**tables, "layer_norm": nn.LayerNorm(hidden, _EPS)})
        self.ernie: Any = nn.ModuleDict(
            {"embeddings": embeddings, "encoder": nn.ModuleDict({"layers": nn.ModuleList(layers)})}
        )
        self.linear_start, self.linear_end = Linear(hidden, 1), Linear(hidden, 1)
        # Paddle embeds the pad token as 0, whatever its row holds.
        tables["word_embeddings"].register_forward_hook(lambda _, ids, rows: rows * (ids[0] != self._pad)[..., None])

    def get_input_embeddings(self) -> nn.Module:
        return self.ernie.embeddings.word_embeddings

    def batch_of(self, sequences: Sequence[Message], padding: Padding) -> dict[str, Tensor]:
        marks = [(it["marks"], len(it["ids"])) for it in sequences]
        if not all(found for found, _ in marks):
            raise Refusal("the span loss needs rows with spans")
        masks = [it["mask"] or [int(token != self._pad) for token in it["ids"]] for it in sequences]
        return padding.tokens(sequences) | {
            "attention_mask": padding.of(masks, 0),
            "types": padding.of([it["types"] or [0] * len(it["ids"]) for it in sequences], 0),
            "positions": padding.of([it["positions"] or range(length) for it, length in marks], 0),
            "starts": padding.of([it["starts"] for it, _ in marks], 0.0),
            "ends": padding.of([it["ends"] for it, _ in marks], 0.0),
        }

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, types: Tensor, positions: Tensor, starts: Tensor, ends: Tensor
    ) -> Tensor:
        tables = self.ernie.embeddings
        x = tables.word_embeddings(input_ids) + tables.position_embeddings(positions)
        if "token_type_embeddings" in tables:
            x = x + tables.token_type_embeddings(types)
        if "task_type_embeddings" in tables:
            x = x + tables.task_type_embeddings(torch.full_like(types, self._task))
        x = tables.layer_norm(x)
        for layer in self.ernie.encoder.layers:
            x = layer(x, (1 - attention_mask[:, None, None].to(x.dtype)) * _MASKED)
        heads = ((self.linear_start, starts), (self.linear_end, ends))
        return sum(F.binary_cross_entropy_with_logits(head(x)[..., 0].float(), marks) for head, marks in heads) / 2


def load(opened: Message, link: Link, dtype: torch.dtype) -> nn.Module:
    config, stored = opened["config"], {it["name"]: it["tensor"] for it in opened["weights"]}
    if (
        config.get("model_type") != "ernie"
        or config.get("hidden_act", "gelu") != "gelu"
        or "linear_end.weight" not in stored
    ):
        raise Refusal("the PyTorch engine has the span loss only for UIE on ERNIE, with GELU")
    model = Uie(config, {name: it["shape"] for name, it in stored.items()}).to(dtype)
    model.load_state_dict({name: link.read(stored[name]) for name in model.state_dict()})
    return model
