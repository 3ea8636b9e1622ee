"""Failures made with real PyTorch, and what `audit` says of their captured steps."""

import contextlib

import ckpt_audit
import pytest
import torch
from support import (
    DEVICE,
    FIRST,
    WIDTH,
    Apply,
    LanguageModel,
    VideoChat,
    alarms,
    batch,
    blamed,
    first_non_finite,
    manifest,
    refused,
    step,
)
from torch import nn
from torch.nn import functional as F


class HalfNorm(nn.Module):
    """Squares in the input's dtype, as older model code does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return (
            self.weight
            * (x - x.mean(-1, keepdim=True))
            * (x * x - x.mean(-1, keepdim=True) ** 2).mean(-1, keepdim=True).rsqrt()
        )


def non_finite_weights(model):
    return sum(int((~parameter.isfinite()).sum()) for parameter in model.parameters())


def verdicts(report):
    return [fix["verdict"] for fix in report["fixes"]]


def test_float16_lora_behind_a_vision_encoder(replay):
    def train(model, scaler):
        optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=2.5e-7)
        with ckpt_audit.capture(model, optimizer, "step"):
            loss = model(torch.randn(3, 3, 8, 8), **batch())["loss"]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        assert loss.isfinite()

    model = VideoChat()
    train(model, torch.amp.GradScaler(DEVICE, enabled=False))
    report = ckpt_audit.check("step")
    cause = report.findings[0]
    assert (cause.rule, cause.severity) == ("dtype-mismatch/fp16-adam", "error")
    assert cause.tensors == [name for name, _ in model.named_parameters() if "lora_" in name]
    assert cause.change == {"trainable_dtype": "float32", "loss_scale": "dynamic"}

    replayed = replay(code=1)
    assert replayed["baseline"]["first_non_finite"]["phase"] == "optimizer"
    assert replayed["captured"]["agreement"]["non_finite_replayed"] == non_finite_weights(model) > 0
    assert (replayed["fixes"][-1]["change"], replayed["fixes"][-1]["verdict"]) == (cause.change, "confirmed")
    # B starts at 0 and holds so small a step, but A never would.
    assert verdicts(replay("--fix", "trainable_dtype=bfloat16", code=1)) == ["drifts"]

    cured = VideoChat()
    for parameter in filter(lambda it: it.requires_grad, cured.parameters()):
        parameter.data = parameter.data.float()
    train(cured, torch.amp.GradScaler(DEVICE, init_scale=1024))
    assert alarms() == [] and non_finite_weights(cured) == 0


def test_a_half_model_under_adamw(replay):
    model = LanguageModel().half()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    with ckpt_audit.capture(model, optimizer, "step"):
        loss = step(model, optimizer)
    assert alarms()[:2] == ["dtype-mismatch/fp16-adam", FIRST]

    replayed = replay(code=1)
    assert replayed["baseline"]["steps"][0]["loss"] == loss
    assert "divide by zero" in replayed["baseline"]["first_non_finite"]["cause"]
    assert verdicts(replayed) == ["drifts", "drifts", "confirmed"]
    assert replayed["fixes"][2]["change"] == {"dtype": "float32", "autocast": "bfloat16"}
    assert verdicts(replay("--fix", "lr=1e-9", code=1)) == ["fails"]
    assert verdicts(replay("--fix", "master_weights=true", code=0)) == ["confirmed"]
    assert "before the optimizer" in replay("--fix", "autocast=bfloat16", code=1)["untried"][0]["reason"]


@pytest.mark.asserts_on_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_float16_norm_overflows_during_sampling(replay, mode):
    model = LanguageModel()
    model.layers[1].norm = HalfNorm()
    model.layers[0].mlp[3].bias.data += 300
    model.half().eval()
    with refused(RuntimeError, "probability tensor contains"):
        with ckpt_audit.capture(model, None, "step"), mode():
            torch.multinomial(model(batch()["input_ids"])["logits"][:, -1].softmax(-1), 1)
    assert alarms() == [FIRST] and blamed() == ("forward", "layers.1.norm")
    assert first_non_finite().change == {"dtype": "bfloat16"}

    replayed = replay(code=1)
    assert replayed["baseline"]["first_non_finite"]["site"] == "layers.1.norm"
    assert replayed["captured"]["replayed"] == ["forward"]
    assert (replayed["fixes"][-1]["change"], verdicts(replayed)[-1]) == (
        {"float32_modules": ["layers.1.norm"]},
        "confirmed",
    )
    assert "ckpt_audit.replay" in replay("--fix", "lr=1", code=1)["untried"][0]["reason"]


@pytest.mark.asserts_on_device
def test_a_loss_inside_the_model_refuses_nan():
    loss = Apply(lambda x: F.binary_cross_entropy(x, torch.ones_like(x)))
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x * 0 / 0), nn.Sigmoid(), loss)
    with refused(RuntimeError, "between 0 and 1"):
        with ckpt_audit.capture(model, torch.optim.AdamW(model.parameters()), "step"):
            model(torch.ones(2, 4))
    assert blamed() == ("forward", "1")


def test_a_float16_rms_norm_overflows_to_zeros():
    model = LanguageModel()
    model.layers[1].norm = Apply(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
    model.layers[0].mlp[3].bias.data += 300
    with ckpt_audit.capture(model.half(), None, "step"):
        assert model(batch()["input_ids"])["logits"].isfinite().all()
    assert alarms() == ["dtype-mismatch/zeroed-norm"]


def test_float16_norms_in_a_quantized_model_are_named():
    model = LanguageModel().half().requires_grad_(False)
    model.register_module("packed", nn.Module())
    model.packed.register_buffer("weight", torch.zeros(4, 4, dtype=torch.int8))
    model.value = nn.Linear(WIDTH, 1)
    with ckpt_audit.capture(model, torch.optim.AdamW(model.value.parameters()), "step"):
        model(batch()["input_ids"])
    assert alarms() == ["dtype-mismatch/half-norm-in-quantized"]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_nan_born_in_backward(replay, reentrant):
    model = LanguageModel(reentrant)
    model.layers[0].mlp[2] = Apply(lambda x: x + (x * 0).sqrt())
    # This one makes NaN earlier in the pass, but only where the ReLU before it is off.
    model.layers[1].mlp[2] = Apply(lambda x: (x * x).sqrt())
    optimizer = torch.optim.AdamW(model.parameters())
    with ckpt_audit.capture(model, optimizer, "step"):
        assert step(model, optimizer) < 10
    assert blamed() == ("backward", "layers.0.mlp.2")
    assert first_non_finite().evidence["op"] == "SqrtBackward0"
    fault = replay(code=1)["baseline"]["first_non_finite"]
    assert (fault["phase"], fault["site"]) == ("backward", "layers.0.mlp.2")


class Parent(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.between, self.second = nn.Linear(4, 4), between, nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.between(self.first(x)))


class BadSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


def mask_first_row(x):
    return x.masked_fill(torch.arange(len(x))[:, None] == 0, -torch.inf)


@pytest.mark.parametrize(
    ("part", "loss", "wanted"),
    [
        (lambda: Parent(lambda x: x / 0), torch.sum, ("forward", "1")),
        (lambda: Parent(Apply(lambda x: x.mul_(torch.nan))), torch.sum, ("forward", "1.between")),
        (lambda: Parent(Apply(lambda x: x.relu().log())), torch.sum, ("forward", "1.between")),
        (lambda: Apply(lambda x: x.relu().log()), torch.sum, ("forward", "1")),
        (lambda: nn.Sequential(Apply(mask_first_row), nn.Softmax(-1)), torch.sum, ("forward", "1.1")),
        (lambda: Parent(lambda x: (x * 0).sqrt()), torch.sum, ("backward", "1")),
        (lambda: Parent(Apply(BadSlope.apply)), torch.sum, ("backward", "1.between")),
        (lambda: Parent(Apply(lambda x: torch.where(x > 0, x.sqrt(), 0))), torch.sum, ("backward", "1.between")),
        (nn.Identity, lambda y: y[:0].mean() + y.sum(), ("loss", "loss")),
        (nn.Identity, lambda y: (y * 0).sum().sqrt(), ("backward", "loss")),
    ],
)
@pytest.mark.parametrize("tool", ["capture", "watch"])
def test_the_blame_falls_where_the_value_was_made(part, loss, wanted, tool):
    model = nn.Sequential(nn.Linear(4, 4), part())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    raises = pytest.raises(ckpt_audit.AuditFailed) if tool == "watch" else contextlib.nullcontext()
    with raises, getattr(ckpt_audit, tool)(model, optimizer, "step"):
        loss(model(torch.randn(16, 4))).backward()
        optimizer.step()
    assert blamed() == wanted


def test_an_overflow_to_minus_infinity_alone_is_no_mask():
    model = nn.Sequential(nn.Linear(2, 16), nn.LayerNorm(16)).half()
    model[0].weight.data[0] = -600
    with ckpt_audit.capture(model, None, "step"):
        model(torch.full((3, 2), 100.0).half())
    assert blamed() == ("forward", "0")


def test_masked_logits_and_values_that_are_replaced_raise_no_alarm():
    repaired = nn.Sequential(Apply(lambda x: x.detach() / 0), Apply(lambda x: x.nan_to_num(0, 0, 0)))
    banned = Apply(lambda x: x.masked_fill(torch.arange(40) == 0, -torch.inf))
    model = nn.Sequential(repaired, nn.Linear(4, 40), banned, nn.LogSoftmax(-1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ckpt_audit.capture(model, optimizer, "step"):
        F.nll_loss(model(torch.randn(3, 4)), torch.tensor([1, 2, 3])).backward()
        optimizer.step()
    assert alarms() == []
    assert (first_non_finite().severity, first_non_finite().evidence["site"]) == ("note", "0.0")
    with ckpt_audit.capture(model, None, "step"):
        model(torch.randn(3, 4))
    assert alarms() == []
    with ckpt_audit.capture(model, optimizer, "step"):
        F.nll_loss(model(torch.randn(3, 4)), torch.tensor([0, 2, 3])).backward()
    assert blamed() == ("loss", "loss")


def test_a_bad_batch_and_a_bad_frozen_weight_are_named():
    model = VideoChat()
    with ckpt_audit.capture(model, None, "step"):
        model(torch.full((3, 3, 8, 8), torch.nan), **batch())
    assert blamed() == ("forward", "input") and "pixel_values" in first_non_finite().message

    model.language.layers[1].mlp[0].weight[2, 3] = torch.nan
    with ckpt_audit.capture(model, None, "step"):
        model(torch.randn(3, 3, 8, 8), **batch())
    assert blamed() == ("forward", "language.layers.1.mlp.0")
    assert first_non_finite().tensors == ["language.layers.1.mlp.0.weight"]


@pytest.mark.asserts_on_device
def test_the_label_rules_read_the_batch():
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters())
    with ckpt_audit.capture(model, optimizer, "step"):
        step(model, optimizer, {**batch(), "labels": torch.full((3, 8), -100)})
    assert alarms() == ["label-mask/no-supervised-tokens", FIRST] and blamed() == ("loss", "loss")

    ids = batch()["input_ids"] + 40
    with refused(IndexError) as raised, ckpt_audit.capture(model, optimizer, "step"):
        model(ids, ids)
    assert alarms() == ["label-mask/out-of-range"] and manifest()["exception"].startswith(raised.typename)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_a_note(replay, fused):
    model = LanguageModel()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler(DEVICE, 2.0**30)
    with ckpt_audit.capture(model, optimizer, "step"):
        with torch.autocast(DEVICE, torch.float16):
            loss = model(**batch())["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert alarms() == [] and "scaler skipped this step" in first_non_finite().message
    assert "capture a later one" in replay(code=2)


@pytest.mark.parametrize("scale", [64.0, 2.0**30])
def test_a_scaler_that_refuses_float16_gradients(replay, scale):
    model = LanguageModel().half().eval()
    model(**batch())["loss"].backward()
    norm = torch.nn.utils.get_total_norm([it.grad.float() for it in model.parameters()]).item()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(DEVICE, scale)
    optimizer.zero_grad()
    with pytest.raises(ValueError, match="unscale FP16"), ckpt_audit.capture(model, optimizer, "step"):
        scaler.scale(model(**batch())["loss"]).backward()
        scaler.step(optimizer)
    assert alarms() == ["dtype-mismatch/scaler-on-half", "dtype-mismatch/fp16-adam"]
    if scale == 64:
        assert replay(code=1)["baseline"]["steps"][0]["grad_norm"] == pytest.approx(norm, rel=1e-2)


def test_a_model_may_have_its_own_use_for_ids_and_labels():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed_tokens = nn.Embedding(48, 5)

        def forward(self, input_ids, labels):
            return {"loss": F.cross_entropy(self.embed_tokens(input_ids.clamp(0)).mT, labels)}

    model, ids = Tagger(), batch()["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters())
    for given in (ids, ids.index_fill(1, torch.tensor(0), -200)):
        with ckpt_audit.capture(model, optimizer, "step"):
            step(model, optimizer, {"input_ids": given, "labels": ids % 5})
        assert alarms() == []
