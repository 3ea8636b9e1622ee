"""Rows as the padded tensors that a model or a loss takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .link import Message, Refusal

IGNORED = -100


@dataclass
class Padding:
    token: int
    longest: int | None
    vocabulary: int
    device: torch.device

    def of(self, lists: Sequence[Sequence[Any]], filler: Any) -> Tensor:
        """On the right, to one length."""
        cut = [list(it[: self.longest]) for it in lists]
        length = max(1, *map(len, cut))
        return torch.tensor([it + [filler] * (length - len(it)) for it in cut], device=self.device)

    def tokens(self, sequences: Sequence[Message]) -> dict[str, Tensor]:
        masks = [it["mask"] or [1] * len(it["ids"]) for it in sequences]
        return {"input_ids": self.of([it["ids"] for it in sequences], self.token), "attention_mask": self.of(masks, 0)}

    def labelled(self, sequences: Sequence[Message]) -> dict[str, Tensor]:
        return self.tokens(sequences) | {"labels": self.of([it["labels"] for it in sequences], IGNORED)}

    def answered(self, sequences: Sequence[Message], prefix: str = "") -> dict[str, Tensor]:
        """As TRL's collators have it."""
        batch = self.labelled(sequences)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return {prefix + name: tensor for name, tensor in batch.items()}

    def require_known(self, rows: Sequence[Message]) -> None:
        """On a GPU, an id out of range is a device-side assert."""
        for row in rows:
            for sequence in row["sequences"]:
                used = [
                    *sequence["ids"][: self.longest],
                    *(it for it in sequence["labels"][: self.longest] if it != IGNORED),
                ]
                if (odd := next((it for it in used if not 0 <= it < self.vocabulary), None)) is not None:
                    advice = "use this model's tokenizer"
                    raise Refusal(
                        f"row {row['number']} holds {odd}, and the embedding has {self.vocabulary} rows; {advice}"
                    )


def sides(rows: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    found = [{it["side"]: it for it in row["sequences"]} for row in rows]
    if odd := [row for row, it in zip(rows, found, strict=True) if not {"chosen", "rejected"} <= it.keys()]:
        raise Refusal(f"row {odd[0]['number']} does not fit the loss, which needs a chosen and a rejected sequence")
    return [it["chosen"] for it in found], [it["rejected"] for it in found]


def split(sequence: Message) -> tuple[list[int], list[int]]:
    """The prompt, and the answer from its first label to its last."""
    places = [at for at, label in enumerate(sequence["labels"]) if label != IGNORED] or [len(sequence["ids"])]
    return sequence["ids"][: places[0]], sequence["ids"][places[0] : places[-1] + 1]


def joined(prompt: list[int], answer: list[int]) -> Message:
    return {"ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer, "mask": None}
