"""Small models with code of their own, which no architecture of native replay fits."""

import json
import os
from pathlib import Path

import ckpt_audit
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

# `cuda` runs the tests on a GPU.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
VOCABULARY, WIDTH = 48, 32
FIRST = "nan-scan/first-non-finite"


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


class CausalMask(nn.Module):
    def forward(self, x):
        return torch.full((x.shape[1], x.shape[1]), -torch.inf, dtype=x.dtype).triu(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.softmax, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Softmax(-1), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        weights = self.softmax(q @ k.mT / WIDTH**0.5 + mask)
        return self.out(weights @ v), weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(64, WIDTH))

    def forward(self, x, mask):
        x = x + self.attention(self.norm(x), mask)[0]
        # One norm serves twice.
        return x + self.mlp(self.norm(x))


class LanguageModel(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.embed_tokens, self.mask = nn.Embedding(VOCABULARY, WIDTH), CausalMask()
        self.layers = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed_tokens.weight
        nn.init.normal_(self.head.weight, std=0.05)
        self.reentrant = reentrant

    def forward(self, input_ids, labels=None, prefix=None):
        x = self.embed_tokens(input_ids)
        x = x if prefix is None else torch.cat([prefix.to(x.dtype), x], 1)
        mask = self.mask(x)
        for layer in self.layers:
            x = layer(x, mask) if self.reentrant is None else checkpoint(layer, x, mask, use_reentrant=self.reentrant)
        logits = self.head(x)[:, -input_ids.shape[1] :]
        if labels is None:
            return {"logits": logits}
        return {
            "loss": F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten()),
            "logits": logits,
        }


class VideoChat(nn.Module):
    """A float32 vision encoder that feeds a frozen float16 language model with float16 LoRA."""

    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.GELU(), nn.Flatten(2))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.language = LanguageModel().requires_grad_(False)
        for layer in self.language.layers:
            layer.attention.qkv = Lora(layer.attention.qkv)
        self.language.half()

    def forward(self, pixel_values, input_ids, labels):
        prefix = self.project(self.vision(pixel_values).mT)
        with torch.autocast(DEVICE, torch.float16):
            return self.language(input_ids, labels, prefix)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def batch(seed=0):
    ids = torch.randint(VOCABULARY, (3, 8), generator=torch.Generator().manual_seed(seed), device="cpu").to(DEVICE)
    return {"input_ids": ids, "labels": ids.clone()}


def step(model, optimizer, inputs=None):
    loss = model(**(inputs or batch()))["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def refused(kind, match=None):
    """Expects the error that PyTorch raises on a CPU, which on a GPU is a device-side assert."""
    if DEVICE != "cpu":
        kind, match = RuntimeError, "device-side assert"
    return pytest.raises(kind, match=match)


def alarms(report=None):
    report = report or ckpt_audit.check("step")
    return [finding.rule for finding in report.findings if finding.severity != "note"]


def first_non_finite(path="step"):
    (finding,) = [finding for finding in ckpt_audit.check(path).findings if finding.rule == FIRST]
    return finding


def blamed(path="step"):
    finding = first_non_finite(path)
    assert finding.severity == "error", finding
    return finding.evidence["phase"], finding.evidence["site"]


def manifest(path="step"):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(Path(path, "captured-step.json").read_text(), parse_constant=refuse)


def random_state():
    return torch.get_rng_state() if DEVICE == "cpu" else torch.cuda.get_rng_state()


def state_of(model, optimizer):
    moments = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return [tensor.detach().clone() for tensor in [*model.state_dict().values(), *moments, random_state()]]


def identical(one, other):
    return all(torch.equal(a, b) for a, b in zip(one, other, strict=True))


def fixes(report):
    """Each change that was tried, as `--fix` spells it, with its verdict."""

    def spell(value):
        return ",".join(map(str, value)) if isinstance(value, list) else value

    tried = getattr(report, "json", report)["fixes"]
    return {" ".join(f"{key}={spell(it)}" for key, it in fix["change"].items()): fix["verdict"] for fix in tried}


def line_of(source):
    """The code at `file:line`."""
    file, _, number = source.rpartition(":")
    return Path(file).read_text().splitlines()[int(number) - 1]


def broken_step(model, loss, optimizer=None, **options):
    """Watches one step that has to fail, and gives the finding and the report."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)
    with pytest.raises(ckpt_audit.AuditFailed) as raised, ckpt_audit.watch(model, optimizer, "step", **options):
        loss().backward()
        optimizer.step()
    (finding,) = [it for it in raised.value.report.findings if it.rule == FIRST]
    return finding, raised.value.report
