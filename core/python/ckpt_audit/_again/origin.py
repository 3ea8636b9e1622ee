"""Follows each value that is not finite from the operation that made it.

Every operation's results are looked at as PyTorch dispatches it. One that is not finite has the origin of the operand
that it took that from, or else begins a new one. A value that is later masked out leads nowhere, and is not blamed.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _lines
from .._follow.tape import Entry
from .._lines import Place
from .._tensors import Measure, dtype_name, is_measurable, is_plain, local, tensors_in
from .bench import Cast

_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set"}
# Their slope is infinite somewhere, and the backward pass no longer shows what they were given.
_STEEP = set("sqrt rsqrt pow log log2 log10 log1p div reciprocal acos asin atanh acosh atan2 exp logit xlogy".split())
# On a GPU these assert on NaN, after which nothing can be read there.
_ASSERTING = {"multinomial", "binary_cross_entropy", "bernoulli"}
_MOST_OPERANDS = 4


@dataclass(frozen=True)
class Site:
    place: Place
    module: nn.Module | None
    entry: Entry | None
    op: str
    operands: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Origin:
    site: Site
    time: int
    result: dict[str, Any] | None
    """`None` for an operation that raised."""
    node: str | None = None
    """The autograd node, if it was made in the backward pass."""
    given: Tensor | None = None
    """The operand that was not finite already, if no operation made it."""
    is_mask: bool = False
    """Whether it is an infinity that was put there on purpose."""
    mask: Place | None = None
    """Where the mask was made that the operation could not cope with."""
    is_foreign: bool = False
    """Whether a kernel outside PyTorch wrote it."""

    def is_like(self, other: Origin | None) -> bool:
        return other is not None and (self.site.op, self.site.place.line) == (other.site.op, other.site.place.line)


class Tracker(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, cast: Cast) -> None:
        super().__init__()
        self.entry: Entry | None = None
        self.raised: tuple[BaseException, Origin] | None = None
        self.latest: Origin | None = None
        """Of the last result that was NaN or infinite, and no mask."""
        self._cast = cast
        self._boundary: FrameType | None = None
        self._origins: dict[tuple[torch.device, int], Origin] = {}
        self._unwritten: dict[tuple[torch.device, int], Site] = {}
        self._sites: dict[tuple[int, int], Site] = {}
        self._running: list[nn.Module] = []
        self._thread = threading.get_ident()
        self._clock = itertools.count()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._boundary = sys._getframe(2)
        enter = register_module_forward_pre_hook(self._enter)
        leave = register_module_forward_hook(self._leave, always_call=True)
        with enter, leave, self:
            yield

    def origin_of(self, tensors: Iterable[Tensor]) -> Origin | None:
        """The earliest among those that are NaN or infinite."""
        found = [
            origin
            for tensor in map(_values, tensors)
            if (origin := self._origins.get(_memory(tensor))) is not None and Measure(tensor).non_finite
        ]
        return min(found, key=lambda it: (it.is_mask, it.time), default=None)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, schema = kwargs or {}, getattr(function, "_schema", None)
        if schema is not None and function.is_view:
            return function(*args, **kwargs)
        op, node = _name(function), torch._C._current_autograd_node()
        # Checkpointing runs forward code again, from within a node.
        node = None if torch.is_grad_enabled() and self._running else node
        # While it trains, batch normalisation only writes its running statistics, and does not say so.
        is_training_norm = op.endswith("batch_norm") and len(args) > 5 and args[5] is True
        operands = [_values(it) for _, it in tensors_in(args[:3] if is_training_norm else (args, kwargs))]
        is_in_place = schema is not None and schema.is_mutable
        is_measured = node is None and op in _STEEP and torch.is_grad_enabled()
        before = _measures(operands) if is_measured or is_in_place and len(operands) <= _MOST_OPERANDS else None
        site = self._site(op, node, before if is_measured else None)
        try:
            if op in _ASSERTING and not operands[0].is_cpu and Measure(operands[0]).non_finite:
                raise RuntimeError(f"{op} was given NaN or infinity")
            returned = function(*args, **kwargs)
        except Exception as error:
            with contextlib.suppress(Exception):
                own = Origin(replace(site, operands=_describe(_measures(operands), args)), next(self._clock), None)
                inherited = self.origin_of(operands)
                self.raised = error, own if inherited is None or inherited.is_mask else inherited
            raise
        results = [_values(it) for _, it in tensors_in(returned)]
        for result in results or (operands[:1] if is_in_place else []):
            if op in _UNWRITTEN:
                self._origins.pop(_memory(result), None)
                self._unwritten[_memory(result)] = site
            elif is_measurable(result):
                self._look_at(result, site, node, (operands, before), args, is_in_place)
        return returned

    def _look_at(
        self,
        result: Tensor,
        site: Site,
        node: Any,
        given: tuple[list[Tensor], list[Measure | None] | None],
        args: tuple[Any, ...],
        is_in_place: bool,
    ) -> None:
        memory, (operands, measures) = _memory(result), given
        is_clean = result.element_size() > 1 and math.isfinite(abs(result.sum().item()))
        if is_clean or not (made := Measure(result)).non_finite:
            if not is_in_place and all(memory != _memory(it) for it in operands):
                self._origins.pop(memory, None)
                self._unwritten.pop(memory, None)
            return
        measures = measures or _measures(operands)
        own = Origin(
            replace(site, operands=site.operands or _describe(measures, args)),
            next(self._clock),
            made.to_json(),
            node and node.name().rpartition("::")[2],
        )
        bad = [(it, measure) for it, measure in zip(operands, measures, strict=True) if measure and measure.non_finite]
        # Where infinity and NaN meet, the NaN is what spreads.
        bad = [it for it in bad if it[1].counts[0]] or bad
        sources = [self._origins.get(_memory(it)) or self._from_outside(it, measure, own) for it, measure in bad]
        source = min(sources, key=lambda it: (it.is_mask, it.time), default=None)
        if source is None:
            origin = replace(own, is_mask=node is None and not made.counts[0] and _is_filled(args, measures, made))
        elif source.is_mask and any(
            new and not any(it.counts[at] for _, it in bad) for at, new in enumerate(made.counts)
        ):
            # A mask that only changes its sign is still one.
            is_turned = site.op in ("neg", "mul", "sub", "rsub", "div") and not made.counts[0] and result.numel() > 1
            origin = source if is_turned else replace(own, mask=source.site.place)
        else:
            origin = source
        self._origins[memory] = origin
        self.latest = self.latest if origin.is_mask else origin

    def _from_outside(self, tensor: Tensor, measure: Measure, first_use: Origin) -> Origin:
        memory = _memory(tensor)
        if (site := self._unwritten.get(memory)) is not None:
            origin = Origin(site, first_use.time, measure.to_json(), first_use.node, is_foreign=True)
        else:
            is_mask = not any(measure.counts[:2]) and (measure.high == 0 or not isinstance(tensor, nn.Parameter))
            origin = replace(first_use, result=measure.to_json(), given=tensor, is_mask=is_mask)
        return self._origins.setdefault(memory, origin)

    def _site(self, op: str, node: Any, operands: list[Measure | None] | None) -> Site:
        place, thread = _lines.here(self._boundary), threading.get_ident()
        if node is not None:
            # An operation on a view makes its node a little after it has run.
            keys = ((at, node._sequence_nr() - back) for back in range(3) for at in (self._thread, thread))
            forward = next(filter(None, map(self._sites.get, keys)), Site(Place(), None, None, op))
            # A backward function of the user's own has lines and operations of its own.
            return (
                forward if place.line is None else Site(place.within(forward.place), forward.module, forward.entry, op)
            )
        place = place.within(self.entry.place) if self.entry else place
        site = Site(place, self._running[-1] if self._running else None, self.entry, op, _describe(operands or [], ()))
        self._sites.setdefault((thread, torch._C._autograd._get_sequence_nr() - 1), site)
        return site

    def _enter(self, module: nn.Module, _: object) -> None:
        self._cast.add(module)
        self._running.append(module)

    def _leave(self, module: nn.Module, *_: object) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()


def _name(function: Any) -> str:
    name = getattr(function, "overloadpacket", function).__name__
    return name.strip("_").removeprefix("native_").removesuffix("_forward")


def _values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor if type(tensor) is Tensor else local(tensor)


def _memory(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr() if is_plain(tensor) else id(tensor)


def _measures(tensors: list[Tensor]) -> list[Measure | None]:
    return [
        Measure(it) if is_plain(it) and it.dtype != torch.bool and "float4" not in str(it.dtype) else None
        for it in tensors
    ]


def _describe(measures: list[Measure | None], args: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Its first tensors, and then a number that it was given in place of a second one."""
    tensors = [it.to_json() for it in measures if it is not None][:_MOST_OPERANDS]
    number = args[1] if len(args) > 1 and type(args[1]) is float else None
    return tensors if number is None else [*tensors, {"dtype": dtype_name(torch.float64), "min": number, "max": number}]


def _is_filled(args: tuple[Any, ...], measures: list[Measure | None], made: Measure) -> bool:
    """Whether the infinity was written out, or is the sum of two masks that use the lowest finite value."""
    if any(type(it) is float and math.isinf(it) for it in args):
        return True
    lowest = 0.99 * torch.finfo(made.dtype).min
    return not made.counts[1] and any(
        it is not None and it.dtype.is_floating_point and it.low <= lowest for it in measures
    )
