"""A micro-batch's loss: the model's own, or that of one of TRL's trainers."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
import transformers.trainer_pt_utils
from torch import Tensor, nn

from .._follow.tape import Entry, Pass, Slot
from . import batches
from .batches import IGNORED, Padding
from .keys import Keys
from .link import Message, Refusal

# By the recipe's name: TRL's module, the start of its classes' names, and the options that choose it.
_OF_TRL: dict[str, tuple[str, str, dict[str, Any]]] = {
    "causal-lm": ("trl", "SFT", {}),
    "dpo": ("trl", "DPO", {}),
    "ipo": ("trl", "DPO", {"loss_type": "ipo"}),
    "kto": ("trl", "KTO", {}),
    "reward": ("trl", "Reward", {}),
    "orpo": ("trl.experimental.orpo", "ORPO", {}),
    "cpo": ("trl.experimental.cpo", "CPO", {}),
    "simpo": ("trl.experimental.cpo", "CPO", {"loss_type": "simpo", "cpo_alpha": 0.0}),
}

# The model's class decides which of these it has.
_OWN = ("causal-lm", "seq2seq", "classification")


@dataclass
class MicroBatch:
    function: Callable[..., Tensor]
    tensors: dict[str, Any]
    numbers: list[int]
    """For each row of the tensors, its line in the data."""
    sides: int = 1

    def count_labels(self) -> int:
        """Under a preference loss, its rows."""
        return int((self.tensors["labels"] != IGNORED).sum()) if "labels" in self.tensors else len(self.numbers)

    def as_pass(self, weight: float = 1.0, **more: Any) -> Pass:
        entry = Entry(self.function, arguments=((), self.tensors | more), sides=self.sides)
        return Pass([entry], [(Slot(entry, ""), None)], weight)


class Loss:
    def __init__(self, model: nn.Module, settings: Mapping[str, Any], keys: Keys, padding: Padding) -> None:
        self._model, self._settings, self._padding = model, settings, padding
        self._inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._name = "causal-lm" if settings["loss"] in _OWN else settings["loss"]
        self._kind, self._options = type(self._inner).__name__, _options(self._name, settings) | keys.loss
        self._trainer: Any = None
        if self._name not in ("span", *_OF_TRL):
            raise Refusal(f"the PyTorch engine does not implement the loss {self._name}")
        has_router = hasattr(self._inner.config, "output_router_logits")
        if has_router and "router_loss" in settings:
            self._inner.router_aux_loss_coef = self._inner.config.router_aux_loss_coef = settings["router_loss"]
            self._inner.config.output_router_logits = True
        is_trls = self._options.keys() - {"label_smoothing_factor"} or has_router and settings.get("framework") == "trl"
        if self._name not in ("span", "causal-lm") or is_trls:
            self._trainer = self._make_trainer()

    def of_step(self, step: Sequence[Sequence[Message]]) -> tuple[list[MicroBatch], list[Pass]]:
        made = [self.of_rows(rows) for rows in step]
        if not self._counts_the_step():
            return made, [it.as_pass(1 / len(made)) for it in made]
        # These take the count and do not use it, so a Trainer adds up their micro-batches' means.
        if not self._is_shifted() and not self._options:
            return made, [it.as_pass(1 if "framework" in self._settings else 1 / len(made)) for it in made]
        labels = (it.tensors["labels"][..., self._is_shifted() :] for it in made)
        count = sum(int((it != IGNORED).sum()) for it in labels)
        # TRL makes a step with no label 0, and Trainer 0/0.
        count = max(count, self._settings.get("framework") == "trl")
        return made, [it.as_pass(num_items_in_batch=torch.tensor(count, device=self._padding.device)) for it in made]

    def of_rows(self, rows: Sequence[Message], is_plain: bool = False) -> MicroBatch:
        """A plain one is under the model's own loss, whatever the run's."""
        padding = self._padding
        padding.require_known(rows)
        numbers = [row["number"] for row in rows]
        if self._name in ("causal-lm", "span") or is_plain:
            owners = [row for row in rows for _ in row["sequences"]]
            tensors = self._for_model(owners, [sequence for row in rows for sequence in row["sequences"]])
            function = self._trainers if self._trainer else self._smoothed if self._options else self._own
            function = self._own if is_plain else function
            return MicroBatch(function, tensors, [row["number"] for row in owners])
        if self._name == "kto":
            return self._for_kto(rows)
        chosen, rejected = batches.sides(rows)
        if self._name in ("orpo", "cpo", "simpo"):
            named = (("chosen", chosen), ("rejected", rejected))
            tensors = {f"{side}_{name}": it for side, some in named for name, it in padding.labelled(some).items()}
            return MicroBatch(self._trainers, tensors, numbers)
        tensors = padding.tokens(chosen + rejected) if self._name == "reward" else padding.answered(chosen + rejected)
        return MicroBatch(self._trainers, tensors, numbers, sides=2)

    def _for_model(self, rows: Sequence[Message], sequences: Sequence[Message]) -> dict[str, Tensor]:
        padding = self._padding
        if self._name == "span":
            return self._inner.batch_of(sequences, padding)
        if "SequenceClassification" in self._kind:
            if odd := [row for row in rows if row["target"] is None]:
                raise Refusal(f"row {odd[0]['number']} has no number in `label`, which {self._kind} needs")
            targets, classes = torch.tensor([row["target"] for row in rows]), self._inner.config.num_labels
            if classes > 1 and not (0 <= targets.min() and targets.max() < classes):
                raise Refusal(f"the labels run from {targets.min():g} to {targets.max():g}, for {classes} classes")
            labels = targets.long() if classes > 1 else targets.to(self._inner.dtype)
            tensors = padding.tokens(sequences) | {"labels": labels.to(padding.device)}
            if all(it["types"] for it in sequences) and hasattr(self._inner.config, "type_vocab_size"):
                tensors["token_type_ids"] = padding.of([it["types"] for it in sequences], 0)
            return tensors
        if getattr(self._inner.config, "is_encoder_decoder", False):
            return padding.labelled(sequences)
        for row, sequence in zip(rows, sequences, strict=True):
            if len(sequence["ids"]) != len(sequence["labels"]):
                raise Refusal(
                    f"row {row['number']} has {len(sequence['ids'])} ids and {len(sequence['labels'])} labels"
                )
        return padding.labelled(sequences)

    def _for_kto(self, rows: Sequence[Message]) -> MicroBatch:
        examples = [(row, it) for row in rows for it in row["sequences"]]
        if odd := [row for row, it in examples if it["side"] == "single" and row["label"] is None]:
            raise Refusal(f"row {odd[0]['number']} does not fit KTO, which needs a true or false label")
        labels = [row["label"] if it["side"] == "single" else it["side"] == "chosen" for row, it in examples]
        parts = [batches.split(it) for _, it in examples]
        mismatched = [batches.joined(prompt, parts[at - 1][1]) for at, (prompt, _) in enumerate(parts)]
        tensors = self._padding.answered([it for _, it in examples]) | self._padding.answered(mismatched, "KL_")
        tensors["label"] = torch.tensor(labels, device=self._padding.device)
        return MicroBatch(self._trainers, tensors, [row["number"] for row, _ in examples])

    def _counts_the_step(self) -> bool:
        """Whether the loss is divided by the labels of all micro-batches, as Trainer decides it."""
        if self._name != "causal-lm" or self._settings["loss_reduction"] != "step":
            return False
        takes_any = any(it.kind is it.VAR_KEYWORD for it in inspect.signature(self._inner.forward).parameters.values())
        return bool(getattr(self._inner, "accepts_loss_kwargs", takes_any))

    def _is_shifted(self) -> bool:
        is_seq2seq = getattr(self._inner.config, "is_encoder_decoder", False)
        return not is_seq2seq and "Classification" not in self._kind and "MaskedLM" not in self._kind

    def _own(self, **tensors: Any) -> Tensor:
        if "use_cache" in inspect.signature(self._inner.forward).parameters:
            tensors["use_cache"] = False
        returned = self._model(**tensors)
        return returned if isinstance(returned, Tensor) else returned["loss"]

    def _smoothed(self, labels: Tensor, num_items_in_batch: Tensor | None = None, **tensors: Any) -> Tensor:
        if getattr(self._inner.config, "is_encoder_decoder", False):
            tensors["decoder_input_ids"] = self._inner.prepare_decoder_input_ids_from_labels(labels=labels)
        smoother = transformers.trainer_pt_utils.LabelSmoother(self._options["label_smoothing_factor"])
        counted = {} if num_items_in_batch is None else {"num_items_in_batch": num_items_in_batch}
        return smoother({"logits": self._model(**tensors)["logits"].float()}, labels, self._is_shifted(), **counted)

    def _trainers(self, num_items_in_batch: Tensor | None = None, **tensors: Any) -> Tensor:
        return self._trainer.compute_loss(self._model, tensors, num_items_in_batch=num_items_in_batch)

    def _make_trainer(self) -> Any:
        import datasets

        module, prefix, options = _OF_TRL[self._name]
        library = importlib.import_module(module)
        config, trainer = getattr(library, f"{prefix}Config"), getattr(library, f"{prefix}Trainer")
        known = {it.name for it in dataclasses.fields(config)}
        if unknown := self._options.keys() - known:
            raise Refusal(f"TRL's {config.__name__} has no {min(unknown)}")
        options = options | self._options
        # Native replay's default is that of DPO, and the others have their own.
        options |= {"beta": self._settings["beta"]} if "beta" in known and "beta" in self._settings else {}
        is_on_cpu = self._padding.device.type == "cpu"
        quiet = {"report_to": [], "use_cpu": is_on_cpu, "bf16": False, "gradient_checkpointing": False}
        arguments = config(tempfile.gettempdir(), per_device_train_batch_size=2, **quiet, **options)

        # It is made only for its loss, and so has rows and a tokenizer that mean nothing.
        answers = (
            {"completion": " a", "label": True} if prefix in ("SFT", "KTO") else {"chosen": " a", "rejected": " a a"}
        )
        rows = [
            {"prompt": "a", **answers},
            {"prompt": "a", **answers, **({"label": False} if "label" in answers else {})},
        ]
        given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": _tokenizer(self._padding.token)}
        if prefix in ("DPO", "KTO") and self._model is self._inner:
            shared = {id(it): nn.Parameter(it.detach(), requires_grad=False) for it in self._model.parameters()}
            given["ref_model"] = copy.deepcopy(self._model, shared)
        dtypes = [(it, it.dtype) for it in self._model.parameters() if it.requires_grad]
        made = trainer(self._model, args=arguments, **given)
        made.current_gradient_accumulation_steps = self._settings["grad_accum"]
        # It casts an adapter on a quantized model, which the recipe has accounted for.
        for parameter, dtype in dtypes:
            parameter.data = parameter.data.to(dtype)
        return made


def _options(loss: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's settings of a loss, as its trainer's config names them."""
    options = {key: settings[key] for key in ("loss_weights", "simpo_gamma", "cpo_alpha") if key in settings}
    if types := settings.get("loss_type"):
        options["loss_type"] = types[0] if len(types) == 1 else types
    if smoothing := settings.get("label_smoothing"):
        options["label_smoothing_factor" if loss == "causal-lm" else "label_smoothing"] = smoothing
    return options


def _tokenizer(pad: int) -> Any:
    import tokenizers

    words = {f"<{at}>": at for at in range(pad)} | {"<pad>": pad, "a": pad + 1}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<pad>", bos_token="<pad>"
    )
