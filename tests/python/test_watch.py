import os

import ckpt_audit
import pytest
import torch
from ckpt_audit import _folder, _rerun
from support import (
    DEVICE,
    Apply,
    LanguageModel,
    alarms,
    batch,
    blamed,
    identical,
    manifest,
    random_state,
    state_of,
    step,
)
from torch import nn


@pytest.mark.parametrize("held_bytes", [0, 1 << 30])
def test_the_ruinous_first_step_is_kept_and_undone(replay, monkeypatch, held_bytes):
    monkeypatch.setattr(_folder, "_HELD_BYTES", held_bytes)
    model = LanguageModel().half().eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    before = state_of(model, optimizer)
    ckpt_audit.watch(model, optimizer, "step")
    with pytest.raises(ckpt_audit.AuditFailed, match="(?s)step 0 went wrong.*fp16-adam") as raised:
        step(model, optimizer)
    assert identical(before, state_of(model, optimizer))
    assert raised.value.path.samefile("step") and not raised.value.report.passed
    assert replay(code=1)["fixes"][-1]["verdict"] == "confirmed"


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(("fault", "phase"), [(lambda x: x / 0, "forward"), (lambda x: (x * 0).sqrt(), "backward")])
def test_a_later_step_is_stopped_while_the_weights_are_clean(fault, phase, clips):
    model = LanguageModel(reentrant=False)
    model.layers[1].mlp.append(Apply(lambda x: fault(x) if x.shape[1] == 5 else x))
    optimizer = torch.optim.AdamW(model.parameters())
    ckpt_audit.watch(model, optimizer, "step")
    with pytest.raises(ckpt_audit.AuditFailed, match="step 3 went wrong"):
        for index in range(5):
            before = state_of(model, optimizer)[:-1]
            for length in (8, 5 if index == 3 else 7, 6):
                model(**{name: it[:, :length] for name, it in batch(index).items()})["loss"].backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert identical(before, state_of(model, optimizer)[:-1])
    assert blamed() == (phase, "layers.1.mlp.4") and manifest()["recipe"]["grad_accum"] == 3


def test_a_fault_that_dropout_decides_is_met_again():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1), nn.Dropout(0.02), Apply(lambda x: x / x))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    ckpt_audit.watch(model, optimizer, "step")
    with pytest.raises(ckpt_audit.AuditFailed):
        for _ in range(500):
            model(torch.randn(2, 1)).sum().backward()
            before, buffers = random_state(), [it.clone() for it in model.buffers()]
            optimizer.step()
    assert blamed() == ("forward", "3") and manifest()["step_number"] > 1
    assert identical([before, *buffers], [random_state(), *model.buffers()])


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_a_loop_that_calls_only_parts_of_the_model(monkeypatch, room):
    monkeypatch.setattr(_rerun, "_MOST_BYTES", room)
    model = nn.ModuleDict(
        {"encode": nn.Linear(4, 4), "decode": nn.Sequential(nn.ReLU(inplace=True), Apply(torch.sqrt))}
    )
    model.decode.insert(1, Apply(lambda x: x * (len(x) != 3) + (len(x) != 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ckpt_audit.watch(model, optimizer, "step")
    with pytest.raises(ckpt_audit.AuditFailed, match="step 2"):
        for rows in (5, 4, 3):
            model.decode(model.encode(torch.randn(rows, 4)) + 9).sum().backward()
            optimizer.step()
    assert blamed() == ("backward", "decode.2")


def test_a_gradient_that_is_spoilt_after_clipping_is_caught():
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters())
    ckpt_audit.watch(model, optimizer, "step")
    step(model, optimizer)
    model(**batch())["loss"].backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.layers[0].norm.bias.grad[0] = torch.inf
    with pytest.raises(ckpt_audit.AuditFailed, match="gradients are not finite"):
        optimizer.step()
    assert blamed() == ("backward", "layers.0.norm.bias")


def scaled_steps(model, fused, steps, inputs=None, scale=2.0**24):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler(DEVICE, scale)
    with ckpt_audit.watch(model, optimizer, "step"):
        for _ in range(steps):
            with torch.autocast(DEVICE, torch.float16):
                loss = model(**inputs or batch())["loss"]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return scaler.get_scale(), optimizer


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_may_skip_steps_until_no_scale_helps(fused):
    model = LanguageModel()
    scale, optimizer = scaled_steps(model, fused, steps=12)
    assert scale < 2**23 and optimizer.state[model.head.weight]["step"] > 0 and os.listdir() == []

    with pytest.raises(ckpt_audit.AuditFailed, match="step 0 went wrong: its loss"):
        scaled_steps(model, fused, 1, {**batch(), "labels": torch.full((3, 8), -100)})

    model.layers[0].mlp[2] = Apply(lambda x: x + (x * 0).sqrt())
    with pytest.raises(ckpt_audit.AuditFailed, match="step 4 went wrong.*no loss scale"):
        scaled_steps(model, fused, 9, scale=16.0)
    assert blamed() == ("backward", "layers.0.mlp.2") and "optimizer-state/loss-scale-collapsed" in alarms()


def test_evaluation_and_other_optimizers_raise_no_alarm():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.LBFGS(model.parameters())
    other = nn.Linear(2, 1)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.eye(2)).square().sum()
        loss.backward()
        return loss

    ckpt_audit.watch(model, optimizer, "step")
    with ckpt_audit.watch(model, optimizer, "step"):
        for _ in range(3):
            model(torch.full((2,), torch.nan))
            other(torch.ones(2)).sum().backward()
            torch.optim.SGD(other.parameters(), lr=1e38).step()
            optimizer.step(closure=closure)
    assert os.listdir() == [] and not model._forward_hooks


def test_an_adam_from_another_library_is_known_after_its_update_is_undone():
    class OwnAdamW(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    model = LanguageModel().half()
    optimizer = OwnAdamW(model.parameters())
    ckpt_audit.watch(model, optimizer, "step")
    with pytest.raises(ckpt_audit.AuditFailed, match="fp16-adam"):
        step(model, optimizer)
