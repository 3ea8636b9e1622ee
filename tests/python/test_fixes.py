"""Fixes that are tried on the whole of a live step, and that leave the process as it was."""

import copy

import ckpt_audit
import pytest
import torch
from ckpt_audit._again import memory
from support import DEVICE, Apply, LanguageModel, VideoChat, batch, broken_step, fixes, identical, state_of, step
from test_origin import Net, rows
from torch import nn


def overflowing():
    model = LanguageModel()
    model.layers[1].norm = Apply(lambda x: x * x / (x * x).mean(-1, keepdim=True))
    model.layers[0].mlp[3].bias.data[::2] += 300
    return model


def test_float32_for_the_one_module_is_proven_and_holds_when_applied():
    model = overflowing().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    before = state_of(model, optimizer)[:-1]
    finding, report = broken_step(model, lambda: model(**batch())["loss"], optimizer)
    assert finding.evidence["site"] == "layers.1.norm" and "65504" in finding.message
    assert fixes(report) == {"float32_modules=layers.1.norm": "confirmed"}
    assert identical(before, state_of(model, optimizer)[:-1])

    norm = model.layers[1].norm
    model.layers[1].norm = Apply(lambda x: norm(x.float()).half())
    assert ckpt_audit.replay(model, optimizer, lambda: model(**batch())["loss"]).passed


def test_a_live_fix_under_which_the_loss_runs_away_gets_a_lower_rate():
    model = overflowing().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    _, report = broken_step(model, lambda: model(**batch())["loss"], optimizer)
    assert fixes(report)["float32_modules=layers.1.norm"] == "diverges"
    assert report.json["fixes"][-1]["change"] == {"float32_modules": ["layers.1.norm"], "lr": 1e-4}

    model.float().zero_grad()
    before = step(model, torch.optim.SGD(model.parameters(), lr=1e-3))
    assert model(**batch())["loss"] > 1.5 * before


def test_the_update_of_a_fix_is_the_one_that_pytorch_makes():
    model = LanguageModel().half().eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    report = ckpt_audit.replay(model, optimizer, lambda: model(**batch())["loss"], {"dtype": "bfloat16"})

    def update(dtype):
        other = copy.deepcopy(model).to(dtype)
        before = nn.utils.parameters_to_vector(other.parameters()).double()
        step(other, torch.optim.AdamW(other.parameters(), lr=3e-5))
        return nn.utils.parameters_to_vector(other.parameters()).double() - before

    own, wanted = update(torch.bfloat16), update(torch.float32)
    (fix,) = report.json["fixes"]
    assert (fix["verdict"], report.passed) == ("drifts", False)
    assert fix["update_ratio"] == pytest.approx((own.norm() / wanted.norm()).item(), rel=1e-6)
    assert fix["update_cosine"] == pytest.approx(torch.cosine_similarity(own, wanted, 0).item(), rel=1e-6)


def test_an_autocast_inside_the_model_is_changed_too():
    def forward(x):
        with torch.autocast(DEVICE, torch.float16):
            return inner(x)

    inner = Net()
    model = nn.Sequential(Apply(forward))
    model[0].inner = inner
    x = rows() * 1e6
    _, report = broken_step(model, lambda: model(x).float().mean(), torch.optim.SGD(model.parameters(), lr=1e-6))
    assert list(fixes(report).items())[-1] == ("autocast=bfloat16", "confirmed")


def test_a_new_float16_adapter_behind_a_vision_encoder():
    model, pixels = VideoChat().eval(), torch.randn(3, 3, 8, 8)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=2.5e-7)
    finding, report = broken_step(model, lambda: model(pixels, **batch())["loss"], optimizer)
    assert finding.evidence["phase"] == "optimizer"
    tried = fixes(report)
    assert (tried["eps=1e-06"], tried["trainable_dtype=float32 loss_scale=dynamic"]) == ("drifts", "confirmed")
    assert report.json["captured"]["replayed"] == ["forward", "loss", "backward", "optimizer"]


class Sign(torch.optim.Optimizer):
    """It has attributes of its own, and takes a gradient for granted."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})
        self.steps = []

    def step(self):
        self.steps.append(1)
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 1e-3 * parameter.grad / (parameter.grad * parameter.grad + 1e-12).sqrt()


@pytest.mark.parametrize("kind", [Sign, torch.optim.RMSprop])
def test_a_fix_is_proven_under_any_optimizer(kind):
    model = LanguageModel().half().eval()
    optimizer = kind(model.parameters())
    finding, report = broken_step(model, lambda: model(**batch())["loss"], optimizer)
    assert finding.evidence["phase"] == "optimizer" and "audit replay" not in finding.fix
    assert list(fixes(report).values())[-1] == "confirmed" and getattr(optimizer, "steps", [1]) == [1]


def test_clipping_and_the_loss_scale_are_tried():
    model, x = nn.Linear(4, 1).half(), torch.ones(2, 4).half()
    nn.init.zeros_(model.weight)
    _, report = broken_step(model, lambda: model(x).float().mean() * 3e4, torch.optim.SGD(model.parameters(), lr=4))
    assert fixes(report) == {"max_grad_norm=1.0": "confirmed"}

    model = LanguageModel().eval()

    def loss():
        with torch.autocast(DEVICE, torch.float16):
            return model(**batch())["loss"]

    optimizer = torch.optim.AdamW(model.parameters())
    assert fixes(ckpt_audit.replay(model, optimizer, loss, "loss_scale=1e9")) == {"loss_scale=1000000000.0": "fails"}
    (fix,) = ckpt_audit.replay(model, optimizer, loss, "loss_scale=dynamic").json["fixes"]
    assert fix["verdict"] == "confirmed" and 1 < fix["steps"][0]["loss_scale"] <= 65536


def test_replay_leaves_everything_as_it_was(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
    optimizer, x, held = torch.optim.AdamW(model.parameters()), rows(), list(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    before, gradients = state_of(model, optimizer), [it.grad.clone() for it in held]

    def loss():
        return model(x).square().mean() + held[0].square().sum()

    report = ckpt_audit.replay(model, optimizer, loss, ["autocast=bfloat16", "lr=0.01"])
    assert identical(before, state_of(model, optimizer)) and identical(gradients, [it.grad for it in held])
    assert all(a is b for a, b in zip(held, model.parameters(), strict=True)) and list(tmp_path.iterdir()) == []

    optimizer.zero_grad()
    real = loss()
    real.backward()
    (replayed,) = report.json["baseline"]["steps"]
    assert replayed["loss"] == real.item()
    assert replayed["grad_norm"] == pytest.approx(nn.utils.get_total_norm([it.grad for it in held]).item(), rel=1e-6)


def test_edited_code_is_tried_on_the_kept_batch():
    model, x, y = Net(), rows(zeroed=[2]), torch.zeros(6, 3)
    model.last.bias = None
    optimizer = torch.optim.AdamW(model.parameters())
    broken_step(model, lambda: (model(x) - y).square().sum(-1).sqrt().mean(), optimizer)
    (kept,) = ckpt_audit.load_batch("step", DEVICE)

    def loss(eps):
        return lambda: ((model(kept["x"]) - kept["other.0"]).square().sum(-1) + eps).sqrt().mean()

    assert [ckpt_audit.replay(model, optimizer, loss(eps)).passed for eps in (0, 1e-12)] == [False, True]


def test_what_replay_cannot_do_is_said():
    model, x = Net(), rows()
    optimizer = torch.optim.AdamW(model.parameters())
    for function in (lambda: model(x), lambda: model(x).mean().detach(), lambda: model(x).mean().backward()):
        with pytest.raises(TypeError, match="loss"):
            ckpt_audit.replay(model, optimizer, function)
    for fix, said in [("dtpye=bfloat16", "did you mean dtype"), ("batch_size=2", "batch_size cannot be changed")]:
        with pytest.raises(ckpt_audit.AuditError, match=said):
            ckpt_audit.replay(model, optimizer, lambda: model(x).mean(), fix)
    report = ckpt_audit.replay(model, optimizer, lambda: model(x).mean(), "float32_modules=nothing")
    assert not report.passed and "called nothing" in report.json["untried"][0]["reason"]


def test_fixes_that_would_not_fit_are_left_out_and_the_line_is_still_named(monkeypatch):
    monkeypatch.setattr(memory, "has_room", lambda device, size: False)
    model = overflowing().half()
    finding, report = broken_step(model, lambda: model(**batch())["loss"])
    assert finding.evidence["site"] == "layers.1.norm"
    assert any("left out: fixes" in it.reason and "more than is free" in it.reason for it in report.skipped)
