"""What `capture` records and refuses, and that neither it nor `watch` changes training."""

import contextlib
import copy
import os
import pickle
from pathlib import Path

import ckpt_audit
import pytest
import torch
from ckpt_audit import _folder, _safetensors, _tensors, _trace
from safetensors.torch import load_file
from support import DEVICE, Apply, LanguageModel, alarms, batch, blamed, identical, manifest, state_of, step
from torch import nn


def fresh(**options):
    torch.manual_seed(0)
    model = LanguageModel(**options)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def plain(model, optimizer, seed):
    step(model, optimizer, batch(seed))


def everything(model, optimizer, seed):
    scaler = torch.amp.GradScaler(DEVICE, 128.0)
    for part in range(2):
        with torch.autocast(DEVICE, torch.float16):
            loss = model(**batch(2 * seed + part))["loss"]
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    optimizer.zero_grad(set_to_none=False)


def with_closure(model, optimizer, seed):
    def closure():
        optimizer.zero_grad()
        loss = model(**batch(seed))["loss"]
        loss.backward()
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("loop", [plain, everything, with_closure])
def test_a_healthy_run_stays_quiet_and_bit_identical(replay, loop, reentrant):
    def train(tool):
        model, optimizer = fresh(reentrant=reentrant)
        with ckpt_audit.watch(model, optimizer, "watched") if tool == "watch" else contextlib.nullcontext():
            for seed in range(3):
                with ckpt_audit.capture(model, optimizer, "step") if tool == "capture" else contextlib.nullcontext():
                    loop(model, optimizer, seed)
        assert not any(it._forward_hooks or it._forward_pre_hooks for it in model.modules())
        return state_of(model, optimizer)

    originals = torch.autograd.backward, torch.amp.GradScaler.step
    alone = train(None)
    assert identical(alone, train("watch")) and os.listdir() == []
    assert identical(alone, train("capture")) and os.listdir() == ["step"]
    assert originals == (torch.autograd.backward, torch.amp.GradScaler.step)
    assert ckpt_audit.check("step").findings == []
    agreement = replay(code=0)["captured"]["agreement"]
    assert agreement["matching"] == agreement["compared"]


@pytest.mark.parametrize("held_bytes", [0, 1 << 30])
def test_the_files_hold_the_step_as_the_optimizer_found_it(monkeypatch, held_bytes):
    monkeypatch.setattr(_folder, "_HELD_BYTES", held_bytes)
    model, optimizer = fresh()
    step(model, optimizer)
    weights, state = copy.deepcopy((dict(model.named_parameters()), optimizer.state_dict()["state"]))
    with ckpt_audit.capture(model, optimizer, "deep/step") as captured:
        model(**batch(1))["loss"].backward()
        gradients = {f"gradients/{name}": it.grad.clone() for name, it in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert not captured.path.exists()
    wanted = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": {f"state/{at}/{key}": value for at, of_one in state.items() for key, value in of_one.items()},
        "batch": {f"0/{name}": value for name, value in batch(1).items()},
        "updated": {name: it.flatten() for name, it in model.named_parameters()},
    }
    for name, tensors in wanted.items():
        on_host = {key: it.cpu() for key, it in tensors.items()}
        with torch.device("cpu"):
            torch.testing.assert_close(load_file(f"deep/step/{name}.safetensors"), on_host, rtol=0, atol=0)


def test_every_module_is_measured_both_ways_in_order():
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 1)))
    inputs = torch.randn(5, 2)
    with ckpt_audit.capture(model, None, "step"):
        (3 * model(inputs)).sum().backward()
    calls = manifest()["calls"]
    assert [it["module"] for it in calls if it["phase"] == "forward"] == ["0", "1.0", "1.1", "1", ""]
    backward = [it for it in calls if it["phase"] == "backward"]
    assert backward[0]["module"] is None and [it["module"] for it in backward[-2:]] == ["1.0", "0"]
    assert {it["module"] for it in backward} == {None, "", "0", "1", "1.0", "1.1"}
    (output,), first = calls[0]["outputs"], model[0](inputs)
    assert (output["min"], output["max"], output["shape"]) == (first.min().item(), first.max().item(), [5, 3])
    assert backward[-2]["inputs"][0]["max"] == pytest.approx(3 * model[1][1].weight.max().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2])
def test_a_measure_counts_what_is_not_finite_and_ranges_over_the_rest(monkeypatch, dtype):
    monkeypatch.setattr(_tensors, "_PIECE", 3)
    values = torch.tensor([[-2, torch.nan, torch.inf, 0.5], [-torch.inf, -torch.inf, 4, 1]]).to(dtype)
    measures = [_tensors.Measure(it) for it in (values.T, values[:, 3], values[0, 1])]
    found = [[it.to_json()[key] for key in ("min", "max", "nan", "pos_inf", "neg_inf")] for it in measures]
    assert found == [[-2, 4, 1, 1, 2], [0.5, 1, 0, 0, 0], [None, None, 1, 0, 0]]


@pytest.mark.parametrize("summed_on", [{"cpu"}, set()])
def test_sums_and_norms_agree_on_what_is_finite(monkeypatch, summed_on):
    monkeypatch.setattr(_tensors, "_SUMMED_ON", summed_on)
    assert _tensors.all_finite([torch.full((9,), 6e4).half(), torch.ones(2), torch.eye(2).to_sparse()])
    for odd in (torch.nan, torch.inf, -torch.inf):
        assert not _tensors.all_finite([torch.ones(2), torch.tensor([-2, odd, 0.5])])


@pytest.mark.parametrize("is_late", [False, True])
def test_the_measures_outlive_a_device_that_can_no_longer_be_read(monkeypatch, replay, is_late):
    def read(tensor, *_, on_host=_safetensors.on_host, **options):
        if isinstance(tensor, nn.Parameter):
            raise RuntimeError("device-side assert")
        return on_host(tensor, **options)

    model, optimizer = fresh()
    model.layers[0].mlp[2] = Apply(lambda x: x / 0)
    with pytest.raises(RuntimeError, match="device-side"), ckpt_audit.capture(model, optimizer, "step"):
        model(**batch())["loss"].backward()
        monkeypatch.setattr(_safetensors, "on_host", read)
        is_late or optimizer.step()
    assert blamed() == ("forward", "layers.0.mlp.2") and "device-side" in manifest()["exception"]
    assert replay(code=1)["baseline"]["first_non_finite"]["site"] == "layers.0.mlp.2"
    assert os.listdir() == ["step"]


def test_a_long_generation_keeps_the_pass_that_breaks(monkeypatch):
    monkeypatch.setattr(_trace, "_MOST_CALLS", 10)
    model = nn.Sequential(nn.Identity(), Apply(lambda x: 1 / x))
    model.register_parameter("unused", nn.Parameter(torch.ones(1)))
    with ckpt_audit.capture(model, None, "step"):
        for value in range(-40, 40):
            model(torch.full((2,), float(value)))
    assert blamed() == ("forward", "1") and manifest()["dropped_calls"] > 100 > len(manifest()["calls"])


def test_odd_models_are_captured(replay):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse, self.unused = nn.Embedding(9, 4, sparse=True), nn.Linear(2, 2)
            self.lstm = nn.LSTM(4, 4)
            self.norm, self.empty = nn.BatchNorm1d(4), nn.Parameter(torch.ones(0))
            self.wave = Apply(lambda x: torch.fft.fft(x).conj())

        def forward(self, ids):
            x, _ = self.lstm(self.sparse(ids))
            return self.wave(torch.vmap(self.lstm_free)(self.norm(x))).abs().sum() + self.empty.sum()

        def lstm_free(self, row):
            return self.unused(row[:2]).detach().sum() + row

    model, outside = Odd(), nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.SGD([*model.parameters(), outside], lr=0.1)
    with ckpt_audit.capture(model, optimizer, "step"):
        (model(torch.arange(5)) * outside).backward()
        optimizer.step()
    assert alarms() == []
    agreement = replay(code=0)["captured"]["agreement"]
    assert agreement["matching"] == agreement["compared"]


def test_a_model_with_no_parameters_is_captured():
    model = nn.Softmax(-1)
    with ckpt_audit.capture(model, None, "step"):
        model(torch.ones(2))
    assert alarms() == []


def test_copies_of_a_hooked_model_are_left_alone():
    model, optimizer = fresh()
    with ckpt_audit.capture(model, optimizer, "step"), ckpt_audit.watch(model, optimizer, "watched"):
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(**batch())
        step(model, optimizer)
    assert [it["module"] for it in manifest()["calls"] if it["phase"] == "forward"].count("") == 1


def test_only_the_first_step_of_a_block_is_kept(caplog):
    model, optimizer = fresh()
    with ckpt_audit.capture(model, optimizer, "step"):
        losses = [step(model, optimizer) for _ in range(3)]
    assert manifest()["losses"] == losses[:1] and "first of 3 steps" in caplog.text
    with pytest.raises(ckpt_audit.AuditError, match="nothing was captured"), ckpt_audit.capture(model, optimizer, "x"):
        step(*fresh())


def test_only_an_earlier_captured_step_is_replaced():
    model, optimizer = fresh()
    for path in ("step", "step", "link"):
        with ckpt_audit.capture(model, optimizer, path):
            loss = step(model, optimizer)
        Path("link").is_symlink() or Path("link").symlink_to("step")
    assert manifest()["losses"] == [loss] and sorted(os.listdir()) == ["link", "step"]

    Path("model").mkdir()
    for file in ("model/config.json", "step/notes.txt", "file"):
        Path(file).write_text("mine")
    for path in ("model", "step", "file", "file/step", ".", "step/inside"):
        with pytest.raises(ckpt_audit.AuditError):
            ckpt_audit.capture(model, optimizer, path)
    with pytest.raises(ckpt_audit.AuditError, match="holds late"), ckpt_audit.capture(model, optimizer, "new"):
        step(model, optimizer)
        Path("new/late").mkdir(parents=True)
    assert Path("step/notes.txt").read_text() == "mine"
    assert sorted(os.listdir()) == ["file", "link", "model", "new", "step"]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_earlier_step(monkeypatch, failure):
    model, optimizer = fresh()
    with ckpt_audit.capture(model, optimizer, "step"):
        loss = step(model, optimizer)
    write = _safetensors.write

    def fail_late(path, tensors):
        write(path, tensors)
        if path.name == "weights.safetensors":
            raise failure

    monkeypatch.setattr(_safetensors, "write", fail_late)
    with pytest.raises(failure), ckpt_audit.capture(model, optimizer, "step"):
        step(model, optimizer)
    assert manifest()["losses"] == [loss] and os.listdir() == ["step"]


@pytest.mark.parametrize("tool", ["capture", "watch"])
def test_arguments_of_the_wrong_kind_are_refused(tool):
    model, optimizer = fresh()
    for arguments in ((optimizer, model), (model, [model])):
        with pytest.raises(TypeError, match="must be"):
            getattr(ckpt_audit, tool)(*arguments, "step")


def test_a_model_that_runs_inside_a_compiled_wrapper_is_still_followed():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x / 0))
    with ckpt_audit.capture(model, None, "step"):
        torch.compile(model, backend="eager")(torch.ones(2))
    assert blamed() == ("forward", "1")
