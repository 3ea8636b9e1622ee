"""Takes whole training steps on a bench, and measures them. What the figures mean is for the binary to say."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._follow.tape import Pass
from .._tensors import all_finite, count_non_finite, is_measurable, size_of, tensors_in
from . import memory
from .bench import Bench, Settings
from .locate import Found, backward, forward, locate
from .program import Choice
from .update import twins_for

# Where GradScaler starts.
_FIRST_SCALE = 65536.0
_PIECE = 1 << 22


@dataclass
class Step:
    passes: Sequence[Pass]
    choices: Sequence[Choice | None] | None = None
    last_alone: Pass | None = None
    """The last micro-batch as if it were the whole step, where its loss can be had so."""
    rate_share: float | None = None
    """Of the optimizer's rates, where they are scheduled."""

    def parts(self) -> Iterator[tuple[Pass, Choice | None]]:
        pairs = zip(self.passes, self.choices or [None] * len(self.passes), strict=True)
        return ((found, choice) for found, choice in pairs if choice is None or choice.rows)


@dataclass
class Measured:
    steps: list[dict[str, Any]] = field(default_factory=list)
    loss_after: float | None = None
    loss_again: float | None = None
    """That of the first step's rows at the end."""
    fault: dict[str, Any] | None = None
    found: Found | None = None
    update: dict[str, Tensor] = field(default_factory=dict)
    """How each weight moved or, with no backward pass, what the model gave."""
    is_new_lora: bool = False
    non_finite_after: dict[str, int] = field(default_factory=dict)

    def to_json(self, reference: Measured | None = None) -> dict[str, Any]:
        answer: dict[str, Any] = {"steps": self.steps, "loss_after": self.loss_after, "fault": self.fault}
        answer |= {} if self.loss_again is None else {"loss_again": self.loss_again}
        if reference is not None:
            has_gradient = any(step.get("grad_norm") is None or step["grad_norm"] > 0 for step in reference.steps)
            answer["reference"] = {"is_finite": reference.fault is None, "has_gradient": has_gradient}
            answer["reference"]["sums"] = self._compare(reference) if reference.fault is None else {}
        return answer

    def _compare(self, reference: Measured) -> dict[str, list[float]]:
        sums: dict[str, list[float]] = {}
        stuck = moved = 0
        for name, update in self.update.items():
            group = next((it for it in ("lora_A", "lora_B") if self.is_new_lora and it in name), "others")
            totals = sums.setdefault(group, [0.0, 0.0, 0.0])
            pieces = (it.reshape(-1).split(_PIECE) for it in (update, reference.update[name]))
            for own, wanted in zip(*pieces, strict=True):
                # The square of a small update would underflow.
                own, wanted = own.cpu().double(), wanted.cpu().double()
                for at, (one, other) in enumerate(((own, own), (wanted, wanted), (own, wanted))):
                    totals[at] += torch.dot(one, other).item()
                stuck += int(((own == 0) & (wanted != 0)).count_nonzero())
                moved += int(wanted.count_nonzero())
        if self.steps and moved:
            self.steps[0]["updates_rounded_away"] = stuck / moved
        return sums


class Trial:
    def __init__(self, bench: Bench, loss_scale: float | None = None) -> None:
        """`loss_scale` is where a dynamic one stood."""
        self._bench, self._settings = bench, {**bench.observed, **bench.change}
        scale = self._settings.get("loss_scale", "none")
        self.on_fault: Callable[[Bench, Step, Measured], None] = lambda *_: None
        """Called while the weights are those that the step broke on."""
        self._is_dynamic = scale == "dynamic"
        self.scale = (loss_scale or _FIRST_SCALE) if self._is_dynamic else 1.0 if scale == "none" else float(scale)

    def run(self, steps: Sequence[Step], asked: int, is_judged: bool) -> Measured:
        """Runs the steps that were `asked` for. One that is judged is at the peak rate, and may need more of them."""
        bench, measured = self._bench, Measured()
        self._require_room(is_judged)
        with bench.set_up(is_for_update=True):
            if not any(found.roots for found in steps[0].passes):
                return self._forward_only(steps[0])
            halves = [it for name, it in bench.weights.items() if "lora_B" in name]
            measured.is_new_lora = bool(halves) and not any(it.any() for it in halves)
            # A new LoRA's A gets no gradient until B has moved.
            judged_after = (2 if measured.is_new_lora else 1) if is_judged else 0
            has_masters = bool(self._settings.get("master_weights"))
            stepped = {name: it.detach().float() if has_masters else it for name, it in bench.weights.items()}
            live = bench.trainable
            first = {name: it.dtype for name, it in bench.weights.items()}
            twins = twins_for(
                bench.cast.subject, {live[name]: it for name, it in stepped.items()}, bench.change, is_judged
            )
            peaks = [(group, group.get("lr")) for twin in twins for group in twin.param_groups]
            for index in range(max(len(steps), judged_after)):
                step = steps[min(index, len(steps) - 1)]
                for group, peak in peaks if step.rate_share is not None else ():
                    group["lr"] = peak * step.rate_share
                self._step(step, index, stepped, twins, measured)
                if measured.fault is not None:
                    break
                if not measured.update and index + 1 >= judged_after > 0:
                    has_learnt = sum(it["grad_norm"] > 0 for it in measured.steps) >= judged_after
                    if has_learnt or index + 1 >= len(steps):
                        for name, now in stepped.items():
                            measured.update[name] = now.detach().float() - live[name].detach().to(first[name]).float()
                if measured.update and bench.is_reference:
                    break
                if index + 1 == asked:
                    self._look_after(step, index, measured)
                    self._look_again(steps[0], index, measured)
        return measured

    def _require_room(self, is_judged: bool) -> None:
        bench = self._bench
        weights = list(bench.trainable.values())
        # A copy, its gradient and two moments, and the update.
        needed = bench.bytes_needed() + sum(it.numel() for it in weights) * (16 + 8 * is_judged)
        device = next((it.device for it in bench.cast.subject.model.parameters()), torch.device("cpu"))
        if not memory.has_room(device, needed):
            raise MemoryError(f"its copies would take {needed / 2**30:.1f} GiB on {device}, which is more than is free")

    def _step(self, step: Step, index: int, stepped: dict[str, Tensor], twins: list[Any], measured: Measured) -> None:
        bench = self._bench
        loss = self._gradients(step)
        figures: dict[str, Any] = {
            "loss": loss,
            "loss_scale": self.scale if self._is_dynamic or self.scale != 1 else None,
        }
        measured.steps.append(figures)
        gradients = self._hand_over(stepped)
        norm = math.sqrt(sum(torch.linalg.vector_norm(_values(it).float()).item() ** 2 for it in gradients))
        figures["grad_norm"] = norm
        if not math.isfinite(loss) or not math.isfinite(norm) and not all_finite(gradients):
            self._explain(step, index, "loss" if not math.isfinite(loss) else "backward", measured)
            return
        if most := self._settings.get("max_grad_norm"):
            for gradient in gradients:
                gradient.mul_(min(1.0, most / (norm + 1e-6)))

        def closure() -> Tensor:
            loss = self._gradients(step)
            self._hand_over(stepped)
            return torch.tensor(loss)

        before = count_non_finite(bench.weights.items())
        for twin in twins:
            declared = inspect.signature(twin.step).parameters.get("closure")
            twin.step(closure) if declared is not None and declared.default is declared.empty else twin.step()
        for name, weight in bench.weights.items():
            weight.grad = stepped[name].grad = None
            if stepped[name] is not weight:
                weight.detach().copy_(stepped[name])
        torch.clear_autocast_cache()
        figures["second_moments_lost"] = max((_lost(it) for twin in twins for it in twin.state.values()), default=0.0)
        after = count_non_finite(bench.weights.items())
        if ruined := {name: count for name, count in after.items() if count > before.get(name, 0)}:
            figures["weights_non_finite"] = sum(ruined.values()) / sum(it.numel() for it in bench.weights.values())
            measured.fault = {"step": index, "phase": "optimizer", "site": next(iter(ruined))}
            measured.non_finite_after = after

    def _gradients(self, step: Step) -> float:
        """Backs a dynamic scale off on the same batch, until the gradients are finite or no scale would do."""
        loss, is_sound = self._passes(step, self.scale)
        if not is_sound and self._is_dynamic and math.isfinite(loss) and self.scale > 1:
            highest, self.scale = self.scale, 1.0
            loss, is_sound = self._passes(step, 1.0)
            while is_sound and (highest := highest / 2) >= 1:
                if self._passes(step, highest)[1] or highest < 2:
                    self.scale = highest
                    break
        return loss

    def _passes(self, step: Step, scale: float) -> tuple[float, bool]:
        bench, loss = self._bench, 0.0
        for weight in bench.weights.values():
            weight.grad = None
        for found, choice in step.parts():
            ran = forward(bench, found, choice)
            loss += sum(it.item() for it in ran.losses) * found.weight
            backward(bench, ran, scale * found.weight)
        return loss, all_finite(it.grad for it in bench.weights.values() if it.grad is not None)

    def _hand_over(self, stepped: dict[str, Tensor]) -> list[Tensor]:
        """Unscales the gradients, as those of the tensors that the optimizer steps."""
        for name, weight in self._bench.weights.items():
            if weight.grad is not None:
                stepped[name].grad = weight.grad.to(stepped[name].dtype).div_(self.scale)
        return [it.grad for it in stepped.values() if it.grad is not None]

    def _explain(self, step: Step, index: int, phase: str, measured: Measured) -> None:
        measured.fault = {"step": index, "phase": phase, "site": "loss"}
        with contextlib.suppress(Exception):
            measured.found = locate(self._bench, step.passes, self.scale, step.choices, has_raised=True)
        if measured.found is not None:
            origin = measured.found.to_json(self._bench)
            measured.fault |= {"phase": origin["phase"], "origin": origin}
        self.on_fault(self._bench, step, measured)

    def _look_after(self, step: Step, index: int, measured: Measured) -> None:
        *_, (found, choice) = step.parts()
        if step.last_alone is not None:
            found, choice = step.last_alone, None
        measured.loss_after = sum(it.item() for it in forward(self._bench, found, choice).losses) * found.weight
        if not math.isfinite(measured.loss_after):
            self._explain(Step([found], [choice]), index + 1, "loss", measured)

    def _look_again(self, first: Step, index: int, measured: Measured) -> None:
        parts = list(first.parts())
        if index == 0 and len(parts) == 1:
            measured.loss_again = measured.loss_after
        elif measured.fault is None:
            losses = (
                (it.item(), found) for found, choice in parts for it in forward(self._bench, found, choice).losses
            )
            measured.loss_again = sum(loss * found.weight for loss, found in losses)

    def _forward_only(self, step: Step) -> Measured:
        """Sampling has no update, so what the model first gives is compared."""
        measured, model = Measured(steps=[{}]), self._bench.cast.subject.model

        def keep(module: object, args: object, returned: object) -> None:
            if not measured.update:
                tensors = [it for _, it in tensors_in(returned) if is_measurable(it) and size_of(it) < 1 << 30]
                # Masked logits are minus infinity.
                for first in tensors[:1]:
                    measured.update["output"] = first.detach().float().nan_to_num(0, 0, 0)

        hooks = [it.register_forward_hook(keep) for it in {model, getattr(model, "get_base_model", lambda: model)()}]
        try:
            for found, choice in step.parts():
                outputs = forward(self._bench, found, choice).outputs
                keep(None, None, outputs)
                is_sound = not any(it.isnan().any() or it.isposinf().any() for it in outputs)
                if not is_sound:
                    self._explain(step, 0, "forward", measured)
        except (RuntimeError, ValueError):
            self._explain(step, 0, "forward", measured)
            if measured.found is None or measured.found.origin.result is None:
                raise
        finally:
            for hook in hooks:
                hook.remove()
        return measured


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _lost(state: Settings) -> float:
    """The share of second moments that are stored as 0 beside a first moment that is not."""
    first, second = state.get("exp_avg"), state.get("exp_avg_sq")
    if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape != second.shape:
        return 0.0
    is_narrow = second.dtype == torch.float16
    return int(((second == 0) & (first != 0)).count_nonzero()) / max(1, first.numel()) if is_narrow else 0.0
