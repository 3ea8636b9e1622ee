"""Answers the binary: opens the model that it describes, and makes each run that it asks for."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from .. import _recipe
from .._again.bench import Bench, Cast
from .._again.inquiry import name_rows, sizes_of
from .._again.locate import attempt
from .._again.trial import Measured, Step, Trial
from .._credentials import describe
from .._follow.observer import Seen
from .._subject import Subject
from . import model as models
from . import trainables
from .batches import Padding
from .keys import Keys
from .link import Link, Message, Refusal
from .losses import Loss
from .sketch import sketch_pass

# These act on a model that has been loaded.
_OF_BENCH = ("autocast", "loss_scale", "master_weights", "max_grad_norm", "float32_modules")
_IN_FLOAT32 = {"dtype": "float32", "trainable_dtype": "float32", "is_reference": True, "fused": False}


def serve(file: Any) -> None:
    link = Link(file)
    opened, engines = link.receive() or {}, []

    def start() -> Message:
        engines.append(Engine(link, opened))
        return {"versions": ", ".join(f"{name} {sys.modules[name].__version__}" for name in ("torch", "transformers"))}

    link.send(_answer(start))
    while engines and (request := link.receive()) is not None:
        link.send(_answer(lambda: engines[0].run(request)))  # noqa: B023
        gc.collect()


def _answer(work: Callable[[], Message]) -> Message:
    try:
        return work()
    except (Refusal, MemoryError) as refusal:
        return {"refusal": str(refusal)}
    except (ModuleNotFoundError, metadata.PackageNotFoundError) as error:
        name = str(error.name).partition(".")[0]
        return {"refusal": f"this run needs {name}; run `pip install {name}`"}
    except Exception as error:
        return {"refusal": f"PyTorch raised {describe(error)}"}


@dataclass
class Built:
    subject: Subject
    loss: Loss
    left_out: list[str]
    settings: Message

    def bench(self, is_reference: bool = False) -> Bench:
        change = {} if is_reference else {key: self.settings[key] for key in _OF_BENCH if key in self.settings}
        change |= {"max_grad_norm": self.settings.get("max_grad_norm")}
        return Bench(Cast(self.subject, []), _recipe.observe(self.subject, Seen()), change, is_reference)


class Engine:
    def __init__(self, link: Link, opened: Message) -> None:
        self._link, self._opened, self._keys = link, opened, Keys.of(opened)
        self._device = _device(opened["device"])
        self._reference: tuple[Any, Measured] | None = None

    def run(self, request: Message) -> Message:
        built = self._build(request["settings"])
        is_judged = request["reference"] is not None
        measured = self._train(built, request, is_judged)
        recipe = _recipe.observe(built.subject, Seen())
        reached = request["steps"][: len(measured.steps)]
        answer = {
            "recipe": {key: recipe[key] for key in ("dtype", "trainable_dtype", "attention") if key in recipe},
            "sizes": sizes_of(built.subject),
            "rows": sorted({row["number"] for step in reached for rows in step for row in rows}),
            "labels": sum(built.loss.of_rows(rows).count_labels() for rows in request["steps"][0]),
            "device": str(self._device),
            "left_out": built.left_out,
            "is_new_adapter": trainables.is_planned(self._opened, built.settings),
        }
        if request["sketch"] is not None:
            batch = built.loss.of_rows(request["steps"][0][0], is_plain=True)
            answer["sketches"] = sketch_pass(built.bench(), batch, request["sketch"], bool(answer["is_new_adapter"]))
        del built
        if not is_judged or measured.fault is not None:
            return answer | measured.to_json()
        settings = {key: value for key, value in request["reference"].items() if key not in _OF_BENCH[:3]} | _IN_FLOAT32
        if self._reference is None or self._reference[0] != (settings, request["steps"], request["shares"]):
            self._reference = None
            gc.collect()
            reference = self._train(self._build(settings), request, True, True)
            self._reference = (settings, request["steps"], request["shares"]), reference
        return answer | measured.to_json(self._reference[1])

    def _build(self, given: Message) -> Built:
        opened, link = self._opened, self._link
        settings = {"dtype": models.stored_dtype(opened), **given}
        torch.manual_seed(0)
        model = trainables.adapt(models.load(opened, link, settings, self._device), opened, link, settings, self._keys)
        if (
            settings.get("trainable_dtype", settings["dtype"]) != settings["dtype"]
            or "trainable_dtype" in settings
            and (opened["adapter"] is not None or trainables.is_planned(opened, settings))
        ):
            for parameter in (it for it in model.parameters() if it.requires_grad):
                parameter.data = parameter.data.to(getattr(torch, settings["trainable_dtype"]))
        config = opened["config"]
        vocabulary = len(model.get_input_embeddings().weight)
        pad = next((it for it in (opened["pad"], config.get("pad_token_id")) if it in range(vocabulary)), 0)
        loss = Loss(model, settings, self._keys, Padding(pad, settings.get("max_length"), vocabulary, self._device))
        models.without_dropout(model)
        optimizer, left_out = trainables.optimizer_for(model, opened, link, settings, self._keys)
        left_out += ["images and audio, for which the rows have no column"] * bool(
            {"vision_config", "audio_config"} & {*config}
        )
        return Built(Subject(model, optimizer), loss, left_out, settings)

    def _train(self, built: Built, request: Message, is_judged: bool, is_reference: bool = False) -> Measured:
        bench = built.bench(is_reference)
        if unknown := bench.unmatched():
            raise Refusal(f"no module or class of the model is called {unknown[0]}")
        trial, steps = Trial(bench), []
        numbers: dict[int, list[int]] = {}
        for rows, share in zip(request["steps"], request["shares"], strict=True):
            made, passes = built.loss.of_step(rows)
            steps.append(Step(passes, last_alone=made[-1].as_pass(), rate_share=share))
            numbers |= {
                id(found): it.numbers
                for found, it in zip([*passes, steps[-1].last_alone], [*made, made[-1]], strict=True)
            }

        def narrow(bench: Bench, step: Step, measured: Measured) -> None:
            if measured.found is not None and measured.fault is not None:
                lines = [number for found in step.passes for number in numbers[id(found)]]
                with attempt("the rows", built.left_out):
                    found = name_rows(bench, step.passes, measured.found, trial.scale)[0].get("rows", [])
                    rows = sorted({lines[row - 1] for row in found})
                    measured.fault["origin"] |= {"rows": rows, "row_count": len(set(lines))}

        if not is_judged:
            trial.on_fault = narrow
        return trial.run(steps, request["asked"], is_judged)


def _device(name: str) -> torch.device:
    accelerator: Any = getattr(torch, "accelerator", None)
    if name == "auto":
        return accelerator.current_accelerator() if accelerator and accelerator.is_available() else torch.device("cpu")
    try:
        device = torch.zeros(1, device=name).add(1).cpu().new_zeros(1, device=name).device
    except Exception as error:
        raise Refusal(f"PyTorch cannot use {name} ({describe(error)[:160]}); choose another --device") from None
    if device.type != "cpu" and accelerator:
        accelerator.set_device_index(device)
    return device
