"""The replayed optimizer step against PyTorch's own."""

import ckpt_audit
import pytest
import torch
from support import DEVICE, LanguageModel, batch, manifest, step
from torch.optim import SGD, Adam, AdamW, RMSprop

OPTIMIZERS = {
    "adamw": lambda it: AdamW(it, lr=1e-3),
    "adamw, foreach": lambda it: AdamW(it, lr=1e-3, foreach=True),
    "adamw, fused": lambda it: AdamW(it, lr=1e-3, fused=True),
    "adamw, large eps": lambda it: AdamW(it, lr=torch.tensor(1e-3), eps=1e-4, maximize=True),
    "adam": lambda it: Adam(it, lr=1e-3, weight_decay=0.1, eps=1e-4),
    "groups": lambda it: AdamW(
        [{"params": it[:5], "lr": 1e-2, "betas": (0.8, 0.9), "weight_decay": 0}, {"params": it[5:], "eps": 1e-3}],
        eps=1e-4,
    ),
    "amsgrad": lambda it: Adam(it, lr=1e-3, eps=1e-4, amsgrad=True, betas=(0.9, 0.5)),
    "rmsprop": lambda it: RMSprop(it, lr=1e-4, eps=2**-10, momentum=0.5),
    "sgd": lambda it: SGD(it, lr=0.1),
    "nesterov": lambda it: SGD(it, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_weight_matches_on_the_first_step_and_a_later_one(replay, name, dtype):
    model = LanguageModel().to(dtype)
    optimizer = OPTIMIZERS[name](list(model.parameters()))
    # Fused float16 loses its second moments, and its second update is so large that the third pass overflows.
    for seed in range(2 if dtype == torch.float16 else 3):
        with ckpt_audit.capture(model, optimizer, "step"):
            step(model, optimizer, batch(seed))
        bad = sum(int((~parameter.isfinite()).sum()) for parameter in model.parameters())
        agreement = replay(code=int(bad > 0))["captured"]["agreement"]
        assert agreement["compared"] == sum(parameter.numel() for parameter in model.parameters())
        assert agreement["matching"] == agreement["compared"]
        assert agreement["non_finite_recorded"] == agreement["non_finite_replayed"] == bad
        if bad:
            break
    assert (bad > 0) == (dtype == torch.float16 and name in ("adamw", "adamw, foreach"))


@pytest.mark.parametrize(("fused", "clips"), [(False, True), (True, True), (True, False)])
def test_scaling_clipping_and_accumulation_are_observed(replay, fused, clips):
    model = LanguageModel()
    optimizer, scaler = AdamW(model.parameters(), fused=fused), torch.amp.GradScaler(DEVICE, 256.0)
    with ckpt_audit.capture(model, optimizer, "step"):
        total = 0
        for seed in range(2):
            with torch.autocast(DEVICE, torch.float16):
                loss = model(**batch(seed))["loss"] / 2
            scaler.scale(loss).backward()
            total += loss.item()
        norm = torch.nn.utils.get_total_norm([it.grad for it in model.parameters()]).item() / 256
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        scaler.step(optimizer)
        scaler.update()
    observed = {"dtype": "float32", "autocast": "float16", "loss_scale": "dynamic", "grad_accum": 2, "batch_size": 3}
    assert manifest()["recipe"].items() >= {**observed, "max_grad_norm": 0.25 if clips else None}.items()

    report = replay(code=0)
    (replayed,) = report["baseline"]["steps"]
    assert (replayed["loss"], replayed["loss_scale"]) == (total, 256)
    assert replayed["grad_norm"] == pytest.approx(norm, rel=1e-5) and norm > 0.25
    assert report["captured"]["agreement"]["matching"] == report["captured"]["agreement"]["compared"]


def test_fixes_are_judged_at_the_peak_of_a_warm_up(replay):
    model = LanguageModel().half()
    optimizer = AdamW(model.parameters(), lr=3e-5)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: index / 100)
    with ckpt_audit.capture(model, optimizer, "step"):
        step(model, optimizer)
    report = replay(code=1)
    assert report["baseline"]["settings"]["lr"] == 0 and report["fixes"][-1]["settings"]["lr"] == 3e-5
    assert report["fixes"][-1]["verdict"] == "confirmed"


def test_an_optimizer_that_does_something_else_is_not_taken_for_pytorchs(replay):
    class FaultyAdamW(AdamW):
        def step(self):
            self.param_groups[0]["params"][1].data[0] = torch.nan

    model = LanguageModel()
    optimizer = FaultyAdamW(model.parameters())
    for parameter in model.parameters():
        optimizer.state[parameter] = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
    with ckpt_audit.capture(model, optimizer, "step"):
        step(model, optimizer)
    report = replay(code=1)
    assert report["baseline"]["first_non_finite"]["site"] == "layers.0.norm.weight" and report["fixes"] == []
    assert report["captured"]["agreement"]["matching"] < report["captured"]["agreement"]["compared"] / 2


@pytest.mark.parametrize(
    ("optimizer", "named"),
    [
        (torch.optim.Adafactor, "adafactor"),
        (torch.optim.NAdam, "nadam"),
        (lambda it: RMSprop(it, centered=True), "centered"),
    ],
)
def test_other_optimizers_are_checked_and_not_replayed(replay, optimizer, named):
    model = LanguageModel()
    optimizer = optimizer(model.parameters())
    step(model, optimizer)
    with ckpt_audit.capture(model, optimizer, "step"):
        step(model, optimizer)
    assert ckpt_audit.check("step").findings == []
    assert named in replay(code=2)
