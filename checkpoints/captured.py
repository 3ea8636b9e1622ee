"""Writes the captured-* samples. Needs PyTorch and the ckpt_audit package.

They are version 1 of a format that every release must open, so one that is there is never written again. Run it from
the repository's root with `python -c "import runpy; runpy.run_path('checkpoints/captured.py', run_name='__main__')"`,
which keeps the lines that a sample names relative.
"""

import contextlib
from pathlib import Path

import ckpt_audit
import torch
from torch import Tensor, nn
from torch.nn import functional as F

HERE = Path(__file__).parent
WIDTH, VOCABULARY = 8, 16


class Norm(nn.Module):
    """Squares in the dtype of its input."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        variance = (x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2
        return self.weight * x * (variance + 1e-3).rsqrt()


class Lora(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH)
        self.lora_A, self.lora_B = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_B(self.lora_A(x))


class Chat(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.mix = nn.Embedding(VOCABULARY, WIDTH), Lora()
        self.norm, self.head = Norm(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = self.head(self.norm(self.mix(self.embed_tokens(input_ids))))
        return logits if labels is None else F.cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:])


class Pairs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Linear(WIDTH, 4)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return (self.encode(left) - self.encode(right)).square().sum(-1).sqrt()


def watch_pairs() -> None:
    """In one pair of the dataset, both sides are the same."""
    torch.manual_seed(0)
    model, left, right = Pairs(), torch.randn(32, WIDTH), torch.randn(32, WIDTH)
    right[13] = left[13]
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.suppress(ckpt_audit.AuditFailed), ckpt_audit.watch(model, optimizer, HERE / "captured-root"):
        for pair in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(left, right), 4):
            model(*pair).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def capture_chats() -> None:
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (2, 6))

    model = Chat().half()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=2.5e-7)
    with ckpt_audit.capture(model, optimizer, HERE / "captured-lora"):
        model(ids, ids).backward()
        optimizer.step()

    model = Chat().half()
    model.mix.base.bias.data += 300
    with ckpt_audit.capture(model, None, HERE / "captured-norm"), torch.no_grad():
        model(ids)

    model = Chat()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(3):
        with ckpt_audit.capture(model, optimizer, HERE / "captured-healthy"):
            optimizer.zero_grad()
            model(ids, ids).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


if __name__ == "__main__":
    for name, write in (("captured-lora", capture_chats), ("captured-root", watch_pairs)):
        if not (HERE / name).exists():
            write()
