"""What a plugin in Python is written with. `audit plugins new NAME --lang python` writes one to start from.

A plugin is a file `audit_plugin_NAME.py` with some `Rule`s and a function `check(run, report)`. Tables that have no
class here are objects with the fields of the Rust SDK's types of the same names, with enums as text.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ._plugin.wire import Link, attributes, decoded, entries, text
from ._plugin.wire import Unavailable as Unavailable

if TYPE_CHECKING:
    from numpy import ndarray

_CHUNK = 1 << 20
# NumPy has these under the same names. It gets any other dtype's bits.
_IN_NUMPY = ("bool", "uint", "int", "float16", "float32", "float64", "complex64", "complex128")
_BITS = {"bfloat16": "uint16", "bits16": "uint16", "complex32": "uint32", "qint32": "int32", "qint8": "int8"}


@dataclass(frozen=True)
class Option:
    """A threshold or switch that users set in `audit.toml`. Its default gives it its type."""

    summary: str
    default: float | bool | str | list[str]


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    summary: str
    explanation: str = ""
    """The text of `audit explain`: why the fault matters, and what to do."""
    options: Mapping[str, Option] = field(default_factory=dict)
    symptom: bool = False
    """Whether it finds damage and not its cause. A save on which it fires is not one to resume from."""


@dataclass(frozen=True)
class Stats:
    """From the one scan that all plugins share. `min` to `rms` are of the finite values, and NaN if there is none."""

    finite: int
    nan: int
    pos_inf: int
    neg_inf: int
    zeros: int
    min: float
    max: float
    mean: float
    rms: float
    has_no_blank_run: bool

    @property
    def non_finite(self) -> int:
        return self.nan + self.pos_inf + self.neg_inf

    @property
    def max_abs(self) -> float:
        return max(abs(self.min), abs(self.max)) if self.finite else 0.0


class Tensor:
    def __init__(self, link: Link, row: dict[str, Any]) -> None:
        self._link = link
        self.index: int = row["index"]
        self.file: int = row["file"]
        self.name: str = row["name"]
        """Nested keys joined with `/`."""
        self.key: str = self.name.rpartition("/")[2]
        self.plain_key: str = row["parameter_name"] or self.key
        """The last key, without what wrappers such as `torch.compile`, DDP and PEFT add."""
        self.dtype: str = row["dtype"]
        self.shape: tuple[int, ...] = tuple(row["shape"])
        self.numel: int = math.prod(self.shape)
        self.role: str = row["role"]
        self.origin: str = row["origin"]
        self.stats: Stats | None = row["stats"] and Stats(**row["stats"])
        self.position: int | None = row["position"]
        self.parameter: int | None = row["parameter"]
        """For optimizer state and gradients: its parameter's place in `Run.tensors`."""
        self.parts: list[Any] = attributes(row["parts"])

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}, {list(self.shape)})"

    def values(self, *, stored: bool = False) -> ndarray:
        """All of it, in its shape: as float32, or in the dtype that is `stored`. Each call reads the file."""
        import numpy

        whole = numpy.empty(self.numel, self._dtype(stored))
        for first, chunk in zip(range(0, self.numel, _CHUNK), self.chunks(stored=stored), strict=True):
            whole[first : first + len(chunk)] = chunk
        return whole.reshape(self.shape)

    def chunks(self, start: int = 0, stop: int | None = None, *, stored: bool = False) -> Iterator[ndarray]:
        """A range of its elements in row-major order, as flat read-only arrays of a bounded size."""
        import numpy

        start, stop, _ = slice(start, stop).indices(self.numel)
        for first in range(start, stop, _CHUNK):
            request = {"tensor": self.index, "first": first, "count": min(_CHUNK, stop - first)}
            values = self._link.ask({"Read": request | {"as_floats": not stored}}, "Values")
            yield numpy.frombuffer(values, self._dtype(stored))

    def _dtype(self, stored: bool) -> str:
        own = self.dtype if self.dtype.startswith(_IN_NUMPY) else _BITS.get(self.dtype, "uint8")
        return own if stored else "float32"


class File:
    def __init__(self, row: dict[str, Any], tensors: list[Tensor]) -> None:
        self._metadata, self._tensors = row["metadata"], tensors
        self.index: int = row["index"]
        self.path: str = row["path"]
        self.name: str = self.path.rpartition("/")[2]
        self.format: str = row["format"]
        self.size: int = row["size"]
        self.origin: str = row["origin"]
        self.has_checksums: bool = row["has_checksums"]
        self.observations: list[Any] = attributes(row["observations"])

    @cached_property
    def metadata(self) -> Any:
        """The unpickled object or the JSON document, as dicts and lists, with a `Tensor` in each tensor's place."""
        return decoded(self._metadata, self._tensors.__getitem__)


class Run:
    """One checkpoint, with what is known of its training."""

    def __init__(self, link: Link, asked: dict[str, Any]) -> None:
        tables = asked["tables"]
        self._link = link
        self._options = {(rule, name): decoded(value) for rule, name, value in asked["options"]}
        self.tensors = [Tensor(link, row) for row in tables["tensors"]]
        self.subjects = [tensor for tensor in self.tensors if tensor.origin == "subject"]
        """The tensors without those of an adapter's base."""
        self.files = [File(row, self.tensors) for row in tables["files"]]
        self.training: bool = tables["recipe"]["training"]
        self.settings, self.unresolved = (
            {row["key"]: _with_value(row, "value") for row in tables["recipe"][kind]}
            for kind in ("settings", "unresolved")
        )
        self.recipe: dict[str, Any] = {key: setting.value for key, setting in self.settings.items()}
        """Each setting's value. `settings` has its source and place too."""
        self.plan, self.history, self.data = (attributes(tables[key]) for key in ("plan", "history", "data"))
        self.merged = attributes(tables["merged"])
        if self.merged is not None:
            self.merged.tensors = [Tensor(link, row) for row in tables["merged"]["tensors"]]

    def option(self, rule: Rule, name: str) -> Any:
        if (rule.name, name) not in self._options:
            raise KeyError(f"the rule {rule.name} does not declare the option {name}")
        return self._options[rule.name, name]

    def rows(self) -> Iterator[Any]:
        """Each row of `--data`: its `number`, its `fields`, and `sequences` whose tokens are int64 arrays."""
        import numpy

        rows = self._link.rows()
        try:
            for row in rows:
                for sequence in row["sequences"]:
                    for key in ("input_ids", "labels", "attention_mask"):
                        sequence[key] = None if sequence[key] is None else numpy.array(sequence[key], "int64")
                yield _with_value(row, "fields")
        finally:
            rows.close()


def _with_value(record: dict[str, Any], key: str) -> Any:
    value = decoded(record.pop(key))
    made = attributes(record)
    setattr(made, key, value)
    return made


class Report:
    """What a plugin has to say about one checkpoint."""

    def __init__(self) -> None:
        self._outcome: dict[str, Any] = {"findings": [], "skipped": [], "inapplicable": []}

    def add(
        self,
        severity: str,
        rule: Rule,
        message: str,
        *,
        fix: str = "",
        tensors: Iterable[Tensor] = (),
        file: File | None = None,
        evidence: Mapping[str, object] | None = None,
        change: Mapping[str, object] | None = None,
        observations: Iterable[Any] = (),
    ) -> None:
        """One cause, however many tensors it touches. `change` holds settings that would cure it."""
        if severity not in ("error", "warning", "note"):
            raise ValueError(f"a severity is error, warning or note, and not {severity!r}")
        reported = list(observations)
        finding = {
            "rule": text(rule.name),
            "severity": severity,
            "message": text(message),
            "fix": text(fix),
            "file": None if file is None else file.index,
            "tensors": [tensor.index for tensor in tensors] + [at for seen in reported for at in seen.tensors],
            "observations": [seen.id for seen in reported],
            "evidence": entries(evidence),
            "change": entries(change),
        }
        self._outcome["findings"].append(finding)

    def error(self, rule: Rule, message: str, **details: Any) -> None:
        self.add("error", rule, message, **details)

    def warning(self, rule: Rule, message: str, **details: Any) -> None:
        self.add("warning", rule, message, **details)

    def note(self, rule: Rule, message: str, **details: Any) -> None:
        self.add("note", rule, message, **details)

    def skip(self, rule: Rule | None, reason: str) -> None:
        """The rule, or with None the whole plugin, applies and could not be checked. The report shows it."""
        self._outcome["skipped"].append((text(rule.name if rule else ""), text(reason)))

    def inapplicable(self, rule: Rule | None, reason: str) -> None:
        """It had nothing to look at. Only `--require` shows that."""
        self._outcome["inapplicable"].append((text(rule.name if rule else ""), text(reason)))
