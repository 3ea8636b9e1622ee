import contextlib
import copy
import os
import warnings
import weakref

import ckpt_audit
import pytest
import torch
from ckpt_audit import _folder
from ckpt_audit._follow import tape
from ckpt_audit._health import Probe
from support import (
    DEVICE,
    Apply,
    LanguageModel,
    alarms,
    batch,
    blamed,
    fixes,
    identical,
    manifest,
    random_state,
    state_of,
    step,
)
from test_fixes import Sign
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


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
    monkeypatch.setattr(tape, "MOST_BYTES", room)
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

    broken = LanguageModel()
    broken.layers[0].mlp[2] = Apply(lambda x: x / 0)
    with pytest.raises(ckpt_audit.AuditFailed, match="step 0 went wrong: its loss"):
        scaled_steps(broken, fused, 1)

    model.layers[0].mlp[2] = Apply(lambda x: x + (x * 0).sqrt())
    with pytest.raises(ckpt_audit.AuditFailed, match="step 4 went wrong.*no loss scale"):
        scaled_steps(model, fused, 9, scale=16.0)
    assert blamed() == ("backward", "layers.0.mlp.2") and "optimizer-state/loss-scale-collapsed" in alarms()


def test_a_scale_that_never_falls_does_not_skip_steps_for_ever():
    model = nn.Linear(2, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler(DEVICE, 8.0)
    with pytest.raises(ckpt_audit.AuditFailed, match="(?s)step 15 .*at one loss scale.*sqrt at"):
        with ckpt_audit.watch(model, optimizer, "step"):
            for _ in range(20):
                scaler.scale((model(torch.ones(2)) * 0).sqrt().sum()).backward()
                scaler.step(optimizer)
                scaler.update(8.0)
                optimizer.zero_grad()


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


def train(model, optimizer, steps, spoil=lambda index, inputs: inputs):
    for index in range(steps):
        step(model, optimizer, spoil(index, batch(index)))


@pytest.mark.parametrize("is_read_late", [False, True])
@pytest.mark.parametrize("steps", [4, 6])
def test_every_update_is_checked(monkeypatch, replay, is_read_late, steps):
    monkeypatch.setattr(Probe, "is_free_to_read", not is_read_late)
    model = LanguageModel()
    model.unused = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    updates = iter(range(9))
    optimizer.register_step_post_hook(lambda *_: model.unused.data.div_(next(updates) != 3))
    with pytest.raises(ckpt_audit.AuditFailed, match="step 3 went wrong: its update made weights NaN"):
        with ckpt_audit.watch(model, optimizer, "step", on_fault="skip"):
            train(model, optimizer, steps)
    assert blamed() == ("optimizer", "unused") and "last save" in replay(code=1)["captured"]["advice"]


def test_a_healthy_step_reads_the_device_once_and_copies_no_weight(monkeypatch):
    monkeypatch.setattr(Probe, "is_free_to_read", False)
    model = LanguageModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    weights = {it.data_ptr() for it in model.parameters()}
    with ckpt_audit.watch(model, optimizer, "step"):
        step(model, optimizer)
        model(**batch())["loss"].backward()
        reads, copies = [], []
        for name in ("item", "tolist", "__bool__", "__float__"):
            original = getattr(torch.Tensor, name)
            monkeypatch.setattr(torch.Tensor, name, lambda it, original=original: reads.append(1) or original(it))

        class Copies(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if "copy" in str(function) or "clone" in str(function):
                    copies.extend(it for it in args if torch.is_tensor(it) and it.data_ptr() in weights)
                return function(*args, **kwargs or {})

        with Copies():
            optimizer.step()
        assert (len(reads), copies) == (1, [])


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU is waited for")
@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_step_waits_for_the_gpu_once(fused):
    model, inputs = LanguageModel(), batch()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def waits():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            model(**inputs)["loss"].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(it.message) for it in caught)

    _, alone = waits(), waits()
    with ckpt_audit.watch(model, optimizer, "step"):
        _, watched = waits(), waits()
    assert watched - alone == 1


def test_a_weight_that_is_meant_to_be_infinite_is_no_fault():
    model = LanguageModel()
    model.floor = nn.Parameter(torch.tensor([-torch.inf, 0]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with ckpt_audit.watch(model, optimizer, "step"):
        train(model, optimizer, 3)
    assert os.listdir() == []


def unlabelled(which):
    return lambda index, it: {**it, "labels": torch.full((3, 8), -100)} if which(index) else it


def test_a_batch_with_no_label_does_not_end_the_run(caplog):
    models = [LanguageModel().eval()]
    models.append(copy.deepcopy(models[0]))
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters())
        with ckpt_audit.watch(model, optimizer, "step") if model is models[1] else contextlib.nullcontext():
            train(model, optimizer, 5, unlabelled(lambda index: index in (1, 3)))
    assert identical(*(list(it.parameters()) for it in models)) and os.listdir() == []
    (said,) = caplog.messages
    assert "step 1 has a loss that is not finite" in said and "Every label is ignored" in said

    with pytest.raises(ckpt_audit.AuditFailed, match="for 16 steps every gradient has been 0"):
        with ckpt_audit.watch(model, optimizer, "step"):
            train(model, optimizer, 20, unlabelled(lambda index: True))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Sign])
def test_a_skipped_step_leaves_the_run_as_if_it_had_not_been(kind, caplog):
    def run(inputs, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, momentum=0.5), nn.Linear(2, 1))
        optimizer = kind(model.parameters())
        with ckpt_audit.watch(model, optimizer, "step", **options):
            for x in inputs:
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return [*model.parameters(), model[1].running_var]

    good, bad = torch.randn(4, 2), torch.full((4, 2), torch.nan)
    assert identical(run([good] * 3), run([good, bad, good, bad, good], on_fault="skip"))
    assert manifest()["step_number"] == 1 and "step 3 went wrong" in caplog.messages[-1]
    assert run([good, bad, good], on_fault="warn")[0].isnan().all() and blamed() == ("forward", "input")


def test_a_bad_loss_after_a_harmless_one_is_still_a_fault():
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ckpt_audit.AuditFailed, match="step 1 went wrong"), ckpt_audit.watch(model, optimizer, "step"):
        train(model, optimizer, 1, unlabelled(lambda index: True))
        (model(**batch())["loss"] + torch.zeros(()).log()).backward()
        optimizer.step()


def test_several_optimizers_stop_before_any_has_changed_a_weight():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x + (x * 0).sqrt() if len(x) == 3 else x), nn.Linear(2, 1))
    optimizers = [torch.optim.SGD(model[2].parameters(), lr=0.1), torch.optim.AdamW(model[0].parameters())]
    with pytest.raises(ckpt_audit.AuditFailed, match="step 2"), ckpt_audit.watch(model, optimizers, "step"):
        for count in (4, 4, 3):
            before = [it.clone() for it in model.parameters()]
            model(torch.randn(count, 2)).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert identical(before, model.parameters()) and blamed() == ("backward", "1")


def test_a_generators_output_is_followed_past_the_critics_step():
    model = nn.ModuleDict({"generator": nn.Sequential(nn.Linear(2, 2, bias=False), Apply(lambda x: x.abs().sqrt()))})
    model["critic"] = nn.Linear(2, 1)
    of_generator, of_critic = (torch.optim.Adam(it.parameters()) for it in model.values())
    with pytest.raises(ckpt_audit.AuditFailed, match="step 2") as raised:
        with ckpt_audit.watch(model, [of_critic, of_generator], "step"):
            for index in range(3):
                noise = torch.randn(4, 2)
                noise[1] *= index != 2
                fake = model.generator(noise)
                for optimizer, given in ((of_critic, fake.detach()), (of_generator, fake)):
                    model.zero_grad()
                    model.critic(given).mean().backward()
                    optimizer.step()
    assert blamed() == ("backward", "generator.1") and fixes(raised.value.report) == {"drop_rows=2": "confirmed"}


@pytest.mark.parametrize("tool", ["watch", "capture"])
def test_torch_func_transforms(tool):
    def run(x, is_followed=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2, bias=False), Apply(lambda x: x.abs().sqrt()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def loss(weights, row):
            return torch.func.functional_call(model, weights, row).sum()

        with getattr(ckpt_audit, tool)(model, optimizer, "step") if is_followed else contextlib.nullcontext():
            weights = {name: it.detach() for name, it in model.named_parameters()}
            each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
            model[0].weight.grad = each["0.weight"].mean(0) + torch.func.jacrev(model)(x[0]).detach()
            optimizer.step()
        return list(model.parameters())

    x = torch.randn(4, 2)
    assert identical(run(x), run(x, is_followed=False))
    x[2] = 0
    with pytest.raises(ckpt_audit.AuditFailed) if tool == "watch" else contextlib.nullcontext():
        run(x)
    assert alarms()[0].startswith("nan-scan/")


def test_the_users_own_modes_and_a_deleted_encoder_are_left_alone():
    class Count(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    model, encoder = nn.Linear(2, 1), nn.Linear(2, 2)
    optimizer, depth = torch.optim.SGD(model.parameters(), lr=0.1), torch._C._len_torch_function_stack()
    with ckpt_audit.watch(model, optimizer, "step"):
        with torch.no_grad(), Count(), torch.device(DEVICE):
            features = encoder(torch.ones(2))
        gone = weakref.ref(encoder)
        del encoder
        assert gone() is None and not any(
            isinstance(it, Count) for it in torch.overrides._get_current_function_mode_stack()
        )
        model(features).backward()
        optimizer.step()
    assert torch._C._len_torch_function_stack() == depth and not nn.modules.module._global_forward_pre_hooks


def test_evaluation_keeps_few_of_its_batches():
    model = nn.Linear(2, 1)
    with ckpt_audit.watch(model, torch.optim.SGD(model.parameters(), lr=0.1), "step"), torch.no_grad():
        inputs, outputs = [], []
        for _ in range(100):
            x = torch.randn(2)
            inputs.append(weakref.ref(x))
            outputs.append(model(x) * 2)
        assert sum(it() is not None for it in inputs) <= 16
