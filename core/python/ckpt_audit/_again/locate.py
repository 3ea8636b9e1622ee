"""Runs passes under the tracker, and puts the origin that it finds as a captured step has it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._credentials import describe
from .._follow.tape import Entry, Pass
from .._tensors import Measure, all_finite, is_measurable, is_plain, tensors_in
from .._trace import Trace
from . import program
from .bench import Bench
from .origin import Origin, Tracker
from .program import Choice, Ran


@dataclass
class Found:
    origin: Origin
    micro_batch: int
    spoils: str
    """`loss`, `gradients`, `output`, or `exception` if it made the step raise."""
    given: dict[str, str] | None = None
    adds_gradient: bool = True

    @property
    def is_for_want_of_labels(self) -> bool:
        """Whether it is the mean loss of a micro-batch with no label, which is 0/0 and has gradients of 0."""
        op, result = self.origin.site.op, self.origin.result
        is_average = result is not None and not result["shape"] and result["nan"] > 0 and self.spoils == "loss"
        return is_average and (op.startswith("nll_loss") or op == "div" or op == "mean" and not self.adds_gradient)

    def to_json(self, bench: Bench) -> dict[str, Any]:
        origin, site = self.origin, self.origin.site
        (line, caller), module = site.place, site.module
        found = {
            "phase": self._phase(),
            "op": site.op,
            "node": origin.node,
            "module": None if module is None else bench.cast.names.get(module),
            "class": None if module is None else type(module).__name__,
            "is_outside": module is not None and all(module is not it for it in bench.cast.subject.outer.modules()),
            "is_most": module is not None and _is_most_of(bench.cast.subject.model, module),
            "has_no_grad": site.entry is not None and not site.entry.is_grad_enabled,
            "source": line and str(line),
            "code": line and line.code,
            "called_from": caller and str(caller),
            "operands": site.operands,
            "result": origin.result,
            "given": self.given,
            "mask": origin.mask and str(origin.mask.line),
            "is_foreign": origin.is_foreign,
            "spoils": self.spoils,
            "micro_batch": self.micro_batch,
        }
        return {key: value for key, value in found.items() if value is not None and value is not False}

    def _phase(self) -> str:
        origin, site = self.origin, self.origin.site
        if self.given is None and (origin.node is not None or self.spoils == "gradients"):
            return "backward"
        if self.given is not None or self.spoils != "loss":
            return "forward"
        is_scalar = origin.result is not None and not origin.result["shape"]
        is_of_loss = "loss" in site.op or "entropy" in site.op or "Loss" in type(site.module).__name__
        is_after_modules = site.module is None and site.entry is not None and site.entry.is_grad_enabled
        return "loss" if is_scalar or is_of_loss or is_after_modules else "forward"


def forward(bench: Bench, found: Pass, choice: Choice | None = None, tracker: Tracker | None = None) -> Ran:
    def note(entry: Entry) -> None:
        if tracker is not None:
            tracker.entry = entry

    return program.run(found, bench, choice, note)


def backward(bench: Bench, ran: Ran, factor: float, trace: Trace | None = None) -> None:
    with torch.enable_grad():
        pairs = [(root if factor == 1 else root * factor, given) for root, given in ran.roots if root.requires_grad]
    # A slope that is infinite shows under any gradient.
    pairs += [(it, torch.randn_like(it) / it.numel()) for it in ran.loose]
    if pairs:
        roots = [root for root, _ in pairs]
        if trace is not None:
            trace.claim_rest(roots)
        torch.autograd.backward(roots, [torch.ones_like(it) if given is None else given for it, given in pairs])
    bench.gather_gradients()


def locate(
    bench: Bench,
    passes: Sequence[Pass],
    scale: float = 1.0,
    choices: Sequence[Choice | None] | None = None,
    trace: Trace | None = None,
    has_raised: bool = False,
    is_forward_only: bool = False,
) -> Found | None:
    """The origin of what spoils the gradients or, if nothing does, a loss. Unless the step `has_raised`, an exception
    means that it cannot be run again, and is passed on."""
    harmless = None
    for weight in bench.weights.values():
        weight.grad = None
    for at, found in enumerate(passes):
        tracker, choice = Tracker(bench.cast), choices[at] if choices else None
        if choice is not None and not choice.rows:
            continue
        total = _total([it.grad for it in bench.weights.values() if it.grad is not None])
        try:
            with tracker.following():
                ran = forward(bench, found, choice, tracker)
            ends = [root for root, _ in ran.roots] or ran.outputs
            spoilt = tracker.origin_of(ends)
            spoilt = None if spoilt and spoilt.is_mask and not ran.losses else spoilt
            if not is_forward_only and (found.roots or spoilt is None):
                with tracker.following():
                    backward(bench, ran, scale * found.weight, trace)
        except Exception as error:
            of_op = tracker.raised[1] if tracker.raised and tracker.raised[0] is error else None
            origin = of_op or tracker.latest
            if origin is None or not has_raised and (origin.result is None or choice is not None):
                raise
            return _found(origin, at, "exception", bench, found)
        gradients = [it.grad for it in bench.weights.values() if it.grad is not None]
        if spoilt is not None:
            is_loss = bool(found.roots) or all(it.ndim == 0 for it in ends)
            own = _found(spoilt, at, "loss" if is_loss else "output", bench, found)
            if not found.roots or not all_finite(gradients):
                return own
            own.adds_gradient = total != _total(gradients)
            harmless = (
                own if harmless is None or harmless.is_for_want_of_labels > own.is_for_want_of_labels else harmless
            )
        elif not all_finite(gradients) and (origin := tracker.origin_of(gradients)) is not None:
            return _found(origin, at, "gradients", bench, found)
    return harmless


def _is_most_of(model: nn.Module, module: nn.Module) -> bool:
    own = {id(it) for it in module.parameters()}
    sizes = [(id(it) in own, it.numel()) for it in model.parameters()]
    return 2 * sum(size for is_own, size in sizes if is_own) > sum(size for _, size in sizes)


def _total(gradients: list[Tensor]) -> float:
    return sum(torch.linalg.vector_norm(it._values() if it.is_sparse else it).item() for it in gradients)


def _found(origin: Origin, at: int, spoils: str, bench: Bench, found: Pass) -> Found:
    return Found(origin, at, spoils, None if origin.given is None else _name_given(origin, bench, found))


def _name_given(origin: Origin, bench: Bench, found: Pass) -> dict[str, str]:
    """What the tensor is that was NaN or infinite before the step began."""
    given: Any = origin.given
    address = given.untyped_storage().data_ptr()
    for module in bench.cast.modules:
        for kind, table in (("weight", module._parameters), ("buffer", module._buffers)):
            for name, it in table.items():
                if it is not None and is_plain(it) and it.untyped_storage().data_ptr() == address:
                    return {"kind": kind, "name": ".".join(filter(None, (bench.cast.names.get(module), name)))}
    for name, tensor in tensors_in(program.batch_of([found]).calls):
        if is_measurable(tensor) and Measure(tensor).non_finite and any(Measure(tensor).counts[:2]):
            return {"kind": "input", "name": name.partition(".")[2]}
    return {"kind": "weight" if isinstance(given, nn.Parameter) else "tensor", "name": ""}


@contextlib.contextmanager
def attempt(what: str, left_out: list[str]) -> Iterator[None]:
    """Whatever goes wrong in one part of an inquiry, the rest is still done."""
    try:
        yield
    except Exception as error:
        left_out.append(f"{what} ({describe(error)})")
