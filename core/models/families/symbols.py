"""Values that remember which keys of the config they came from, and whose comparisons can be forced.

Each is a real int, float, str, list or dict, so a model's constructor runs unchanged on them.
"""

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from terms import OPERATORS, Term, without_numbers

Site = tuple[str, int]
# A comparison is known by where it is made and by its form, a switch by its key alone.
Test = tuple[Site | None, Term]


@dataclass(frozen=True)
class Turn:
    """One pass through a loop."""

    site: Site
    index: int
    passes: int
    count: Term


@dataclass
class Tracer:
    """What one build is to do differently, and what it met."""

    flipped: frozenset[Test] = frozenset()
    # Loops that fill a list of modules. Each runs once, with an index that stands for all.
    folded: frozenset[Site] = frozenset()
    # Whether sizes get other values than the config's, which shows the constants that were computed from them.
    is_skewed: bool = False
    # A forced or skewed size can ask for any number of modules.
    most_modules: int = 50_000
    # Classes by name, as a model's file lists those that a word of the config chooses from.
    choices: list[list[str]] = field(default_factory=list)
    is_muted: bool = False
    # Whether a loop over layers may stop after one, as in a nested model, which has a family of its own.
    is_brief: bool = False
    # The length of each loop that was not folded, as a term and a number.
    lengths: list[tuple[Term, int]] = field(default_factory=list)
    looped: set[Site | None] = field(default_factory=set)
    modules: int = 0
    factors: dict[Term, int] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    outcomes: dict[Test, dict[Term, bool]] = field(default_factory=dict)
    sites: dict[Test, set[Site | None]] = field(default_factory=dict)

    def decide(self, term: Term, usual: bool, *, is_switch: bool = False) -> bool:
        site = caller()
        if self.is_muted or (site is None and not is_switch):
            return usual
        test = (None, term) if is_switch else (site, without_numbers(term))
        outcome = usual != (test in self.flipped)
        self.outcomes.setdefault(test, {})[term] = outcome
        self.sites.setdefault(test, set()).add(site)
        return outcome

    def loop(self, site: Site | None, count: "Int") -> Iterator[Any]:
        is_folded = site in self.folded
        depth = sum(turn.site in self.folded for turn in self.turns)
        passes = min(1, count.usual) if self.is_brief and site and "__init__" in site[0] else count.usual
        self.looped.add(site)
        if not is_folded and not self.is_muted:
            self.lengths.append((count.term, count.usual))
        for index in builtins.range(1 if is_folded else passes):
            turn = Turn(site or ("", 0), index, count.usual, count.term)
            self.turns.append(turn)
            try:
                yield number(f"#{depth}", 0, 0) if is_folded else index
            finally:
                self.turns.remove(turn)


tracer = Tracer()


def caller() -> Site | None:
    """The code that uses a symbol, if it is a model's own. The checks in PyTorch decide no parameter."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"] in ("symbols", "builds"):
        frame = frame.f_back
    code = frame.f_code
    is_models = frame.f_globals["__name__"].startswith("transformers.models.")
    return (f"{code.co_qualname}:{code.co_firstlineno}", frame.f_lasti) if is_models else None


class Symbol:
    term: Term
    # Its value under the default config, which is what comparisons go by.
    usual: Any

    def __deepcopy__(self, _: object) -> "Symbol":
        return self


def parts(value: Any) -> tuple[Term, Any, Any]:
    """A value's term, its usual value and its value in this build."""
    if isinstance(value, Int | Float):
        return value.term, value.usual, value.real
    if isinstance(value, Symbol):
        return value.term, value.usual, value.usual
    return (("text", value) if isinstance(value, str) else value), value, value


def arithmetic(name: str, *, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def apply(own: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        terms, usuals, values = zip(*map(parts, (other, own) if is_reflected else (own, other)), strict=True)
        if name in ("*", "//") and type(other) is int and other == 1 and (name == "*" or not is_reflected):
            return own
        return number((name, *terms), OPERATORS[name](*usuals), OPERATORS[name](*values))

    return apply


def comparison(name: str, *, is_swapped: bool = False, is_negated: bool = False) -> Callable[[Any, Any], Any]:
    def compare(own: Any, other: Any) -> Any:
        if not isinstance(other, str if isinstance(own, str) else int | float):
            return NotImplemented
        terms, usuals, _ = zip(*map(parts, (other, own) if is_swapped else (own, other)), strict=True)
        outcome = OPERATORS[name](*usuals)
        is_settled = terms[0] == terms[1] or any(word in getattr(own, "choices", ()) for word in usuals[1:])
        return (outcome if is_settled else tracer.decide((name, *terms), outcome)) != is_negated

    return compare


class Number(Symbol):
    def __bool__(self) -> bool:
        return tracer.decide(self.term, bool(self.usual), is_switch=isinstance(self.term, str))


for method, sign in dict(add="+", sub="-", mul="*", truediv="/", floordiv="//", mod="%", pow="**").items():
    setattr(Number, f"__{method}__", arithmetic(sign, is_reflected=False))
    setattr(Number, f"__r{method}__", arithmetic(sign, is_reflected=True))
for method, sign, is_swapped in [("lt", "<", False), ("le", "<=", False), ("gt", "<", True), ("ge", "<=", True)]:
    setattr(Number, f"__{method}__", comparison(sign, is_swapped=is_swapped))
for method in ("eq", "ne"):
    setattr(Number, f"__{method}__", comparison("==", is_negated=method == "ne"))


class Int(Number, int):
    __hash__ = int.__hash__


class Float(Number, float):
    __hash__ = float.__hash__


class Text(Symbol, str):
    # The words that it was told apart from as it was read.
    choices: list[str]
    __eq__ = comparison("==")
    __ne__ = comparison("==", is_negated=True)
    __hash__ = str.__hash__

    def __contains__(self, part: Any) -> bool:
        return tracer.decide(("in", parts(part)[0], self.term), str.__contains__(self, part))


class List(Symbol, list[Any]):
    def count_of(self) -> Any:
        return number(("len", self.term), builtins.len(self.usual), builtins.len(self.usual))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            # What is made of a part of a list holds only for a list of this length.
            return [self[at] for at in builtins.range(builtins.len(self.usual))[index]]
        at, usual, _ = parts(index)
        others = self.usual if isinstance(index, Symbol) else ()
        return symbol(("at", self.term, at), self.usual[usual], others)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in tracer.loop(caller(), self.count_of()))

    def __contains__(self, item: Any) -> bool:
        term, usual, _ = parts(item)
        return tracer.decide(("in", term, self.term), usual in self.usual)


class Dict(Symbol, dict[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        return symbol(("at", self.term, parts(key)[0]), self.usual[parts(key)[1]])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if parts(key)[1] in self.usual else default


def made(kind: type, term: Term, usual: Any, value: Any) -> Any:
    made = kind(value)
    made.term, made.usual = term, usual
    return made


def number(term: Term, usual: float, value: float) -> Any:
    return made(Int if isinstance(value, int) else Float, term, usual, value)


def symbol(term: Term, usual: Any, others: Iterable[Any] = ()) -> Any:
    """A value of the config. `others` are those that it may have instead."""
    if isinstance(usual, bool):
        return tracer.decide(term, usual, is_switch=True)
    if isinstance(usual, int | float):
        is_size = tracer.is_skewed and not any(word in str(term) for word in ("_id", "drop", "prob", "layer_ind"))
        factor = tracer.factors.setdefault(term, builtins.len(tracer.factors) + 2) if is_size else 1
        return number(term, usual, usual * factor)
    if isinstance(usual, str):
        # Looking a word up in a dict cannot be forced, so the word is chosen as it is read.
        listed = [word for words in tracer.choices if usual in words for word in words]
        words = [word for word in dict.fromkeys([*others, *listed]) if isinstance(word, str) and word != usual]
        chosen = next((w for w in words if tracer.decide(("==", term, ("text", w)), False, is_switch=True)), usual)
        text = made(Text, term, chosen, chosen)
        text.choices = [usual, *words] if words else []
        return text
    if type(usual) in (list, tuple, dict):
        return made(Dict if isinstance(usual, dict) else List, term, usual, usual)
    return usual


class Range:
    """`range`, for a model's file."""

    def __new__(cls, *bounds: Any) -> Any:
        return super().__new__(cls) if any(isinstance(bound, Int) for bound in bounds) else builtins.range(*bounds)

    def __init__(self, *bounds: Any) -> None:
        self.site = caller()
        self.usual = builtins.range(*(parts(bound)[1] for bound in bounds))
        self.bounds = bounds

    def __iter__(self) -> Iterator[Any]:
        if builtins.len(self.bounds) == 1:
            return tracer.loop(self.site, self.bounds[0])
        start, stop, step = (*self.bounds, 1)[:3]
        count = number(parts((stop - start) // step)[0], builtins.len(self.usual), 0)
        return (start + index * step for index in tracer.loop(self.site, count))

    def __len__(self) -> int:
        return builtins.len(self.usual)

    def __getitem__(self, index: Any) -> Any:
        return self.usual[index]


def traced_len(items: Any) -> Any:
    return items.count_of() if isinstance(items, List) else builtins.len(items)


def traced_enumerate(items: Any, start: int = 0) -> Iterator[tuple[Any, Any]]:
    if not isinstance(items, List) or start:
        return builtins.enumerate(items, start)
    return ((index, items[index]) for index in tracer.loop(caller(), items.count_of()))


class IntType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __call__(cls, value: Any = 0, *base: Any) -> Any:
        if isinstance(value, Float):
            return number(("int", value.term), int(value.usual), int(value.real))
        return value if isinstance(value, Int) else int(value, *base)


BUILTINS = {"int": IntType("int", (), {}), "range": Range, "len": traced_len, "enumerate": traced_enumerate}
