"""torch.compile, and TorchScript."""

import contextlib
import functools

import ckpt_audit
import pytest
import torch
from support import first_non_finite, fixes, identical, line_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return Twice.apply(self.layers(x)).square().sum(-1).sqrt()  # at fault


def wrapped(model, compile):
    compiled = compile(model)
    return compiled, lambda x: compiled(x).mean()


def unknown_to_the_tool(model, compile):
    return model, wrapped(model, compile)[1]


def in_place(model, compile):
    model.compile(**compile.keywords)
    return model, lambda x: model(x).mean()


def as_function(model, compile):
    return model, compile(lambda x: model(x).mean())


def by_layer(model, compile):
    model.layers = compile(model.layers)
    return model, lambda x: model(x).mean()


def run(way, tool, inputs, backend="aot_eager"):
    torch._dynamo.reset()
    torch.manual_seed(0)
    counter, model = CompileCounterWithBackend(backend), Model()
    given, loss = way(model, functools.partial(torch.compile, backend=counter, fullgraph=True))
    optimizer = torch.optim.AdamW(model.parameters())
    with ckpt_audit.watch(given, optimizer, "step") if tool == "watch" else contextlib.nullcontext():
        for x in inputs:
            with ckpt_audit.capture(given, optimizer, "step") if tool == "capture" else contextlib.nullcontext():
                loss(x).backward()
                optimizer.step()
                optimizer.zero_grad()
    return list(model.parameters()), (counter.frame_count, counter.op_count)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("tool", ["watch", "capture"])
@pytest.mark.parametrize("way", [wrapped, unknown_to_the_tool, in_place, as_function, by_layer])
def test_no_graph_is_added_or_broken_and_the_line_is_named(way, tool, replay):
    inputs = torch.randn(3, 5, 4)
    (alone, graphs), (followed, followed_graphs) = run(way, None, inputs), run(way, tool, inputs)
    assert identical(alone, followed) and followed_graphs == graphs and graphs[0] == 1

    inputs[2, 3] = 0
    with pytest.raises(ckpt_audit.AuditFailed) if tool == "watch" else contextlib.nullcontext():
        run(way, tool, inputs)
    assert line_of(first_non_finite().evidence["source"]).endswith("# at fault")
    assert fixes(replay(code=1)) == {"drop_rows=4": "confirmed"}


def test_a_step_that_is_compiled_whole_is_still_stopped():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="eager")
    def step(x):
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(ckpt_audit.AuditFailed, match="step 1"), ckpt_audit.watch(model, optimizer, "step"):
        step(torch.randn(5, 4))
        step(torch.zeros(5, 4))
    assert all(it.isfinite().all() for it in model.parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchscript_is_watched():
    model = torch.jit.trace(nn.Sequential(nn.Linear(2, 2, bias=False)), torch.ones(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ckpt_audit.AuditFailed, match="SqrtBackward0"), ckpt_audit.watch(model, optimizer, "step"):
        model(torch.zeros(3, 2)).square().sqrt().sum().backward()
        optimizer.step()
