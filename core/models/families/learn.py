"""Finds out which parts a class has under which config, by building it with each of its tests flipped."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from builds import Build, Part, build, foldable, tests_of, trace_builtins
from symbols import Site, Test, Tracer
from terms import Term, evaluate, joined, keys
from transformers import PreTrainedConfig, PreTrainedModel

# How many modules the builds of one class may have in all. Only models whose loops cannot be folded come near it.
MOST_MODULES = 10_000

# True if, in any of its lists, every term has the truth that stands beside it. An empty one is never true.
Condition = list[list[tuple[Term, bool]]]
ALWAYS: Condition = [[]]
MAYBE: Condition = [[(None, True)]]


@dataclass
class Entry:
    name: str
    part: Part
    when: Condition
    shapes: list[tuple[Condition, tuple[Term, ...]]]
    ties: list[tuple[Condition, str]]


class Learner:
    """For the classes of one family, which share most of their tests."""

    def __init__(self, config: PreTrainedConfig, values: Mapping[str, Any], disobeyed: set[str]) -> None:
        self.config, self.values, self.disobeyed = config, values, disobeyed
        self.opaque: dict[Test, int] = {}
        self.idle: set[tuple[Test, frozenset[Site | None]]] = set()

    def learn(self, model_class: type[PreTrainedModel]) -> tuple[PreTrainedModel, list[Entry]]:
        trace_builtins()
        real = build(model_class, self.config, Tracer())
        try:
            first = build(model_class, self.config, Tracer(folded=foldable(real.model)))
        except Exception:
            first = real
        builds, unexplored = self.explore(model_class, first)
        entries = Evidence(builds, unexplored, self.disobeyed, self.opaque).entries()
        self.correct(entries, real)
        return real.model, entries

    def explore(self, model_class: type[PreTrainedModel], first: Build) -> tuple[list[Build], set[Test]]:
        """Flips each test of each build that has something new. Also returns the tests that there was no time for."""

        folded, looped = first.tracer.folded, first.tracer.looped

        def attempt(flipped: frozenset[Test], *, is_skewed: bool = False) -> Tracer | Build:
            nonlocal folded, looped
            tracer = Tracer(flipped, folded, is_skewed, 2 * first.tracer.modules + 600)
            try:
                built = build(model_class, self.config, tracer)
            except Exception:
                return tracer
            # A flip can lead to loops that no build has run.
            fresh, looped = foldable(built.model) - looped, looped | tracer.looped
            folded |= fresh
            return attempt(flipped, is_skewed=is_skewed) if fresh else built

        builds, tried = [first], {frozenset[Test]()}
        known, met = facts(first), set(first.tracer.outcomes)
        queue = [(first.tracer, facts(first), set(met))]
        unexplored: set[Test] = set()
        while queue:
            parent, usual, tests = queue.pop(0)
            for test in [test for test in parent.outcomes if test in tests]:
                flipped, identity = parent.flipped | {test}, (test, frozenset(parent.sites[test]))
                if flipped in tried or identity in self.idle:
                    continue
                if len(tried) * first.tracer.modules > MOST_MODULES:
                    unexplored |= {test} if parent is first.tracer else set()
                    continue
                tried.add(flipped)
                child = attempt(flipped)
                tracer, found = (child.tracer, facts(child)) if isinstance(child, Build) else (child, usual)
                fresh = set(tracer.outcomes) - met
                if found == usual and not fresh:
                    self.idle.add(identity)
                    continue
                # One that failed may have failed at the end of a chain of comparisons, of which another would hold.
                builds += [child] if isinstance(child, Build) else []
                queue.append((tracer, found, set(tracer.outcomes) if found - known else fresh))
                known |= found
                met |= fresh
        checked: set[Any] = set()
        doubted: set[Any] = set()
        for each in builds:
            if facts(each) - checked:
                checked |= facts(each)
                skewed = attempt(each.tracer.flipped, is_skewed=True)
                doubted |= constants(each, skewed if isinstance(skewed, Build) else None)
        for each in builds:
            for name, part in each.parts.items():
                part.is_optional |= name in doubted
                part.shape = tuple(None if (name, dim) in doubted else dim for dim in part.shape)
                part.counts = tuple(None if (name, count) in doubted else count for count in part.counts)
            for test, outcomes in each.tracer.outcomes.items():
                if test in doubted:
                    outcomes[None] = True
        return builds, unexplored

    def correct(self, entries: list[Entry], real: Build) -> None:
        """Withdraws whatever the default config's own model belies."""
        lengths: dict[str, int] = {}
        for name in real.parts:
            for index in re.finditer(r"(?<![^.])\d+(?=\.)", name):
                lengths[name[: index.start()]] = max(lengths.get(name[: index.start()], 0), int(index[0]) + 1)

        def expand(entry: Entry, name: str, indices: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
            if "*" not in name:
                yield name, indices
                return
            length, counts = lengths.get(name.split("*")[0], 0), list(entry.part.counts)
            if length and evaluate(counts[len(indices)], self.values, indices) != length:
                wrong.add((entry.name.rsplit("*", len(counts) - len(indices))[0], len(indices)))
            for index in range(length):
                yield from expand(entry, name.replace("*", str(index), 1), (*indices, index))

        confirmed: set[tuple[str, int]] = set()
        uneven: set[str] = set()
        wrong: set[tuple[str, int]] = set()
        for entry in entries:
            for name, indices in expand(entry, entry.name, ()):
                part = real.parts.get(name)
                if part is None and self.holds(entry.when, indices):
                    entry.when = MAYBE
                for place, (when, shape) in enumerate(entry.shapes):
                    if part and self.holds(when, indices):
                        sizes = itertools.zip_longest(shape, part.size)
                        kept = [dim if evaluate(dim, self.values, indices) == size else None for dim, size in sizes]
                        entry.shapes[place] = (when, tuple(kept))
                        confirmed.add((entry.name, place))
                        uneven |= {entry.name.split("*")[0]} if tuple(kept) != shape and indices else set()
        # Sizes in such a list change from one element to the next, so those that no build has shown cannot be trusted.
        for entry in (entry for entry in entries if entry.name.split("*")[0] in uneven):
            for place, (when, shape) in enumerate(entry.shapes):
                entry.shapes[place] = (when, shape if (entry.name, place) in confirmed else (None,) * len(shape))
        for entry, (prefix, depth) in itertools.product(entries, wrong):
            if entry.name.startswith(f"{prefix}*"):
                entry.part.counts = (*entry.part.counts[:depth], None, *entry.part.counts[depth + 1 :])

    def holds(self, condition: Condition, indices: tuple[int, ...]) -> bool:
        def is_met(term: Term, truth: bool) -> bool:
            value = evaluate(term, self.values, indices)
            return value is not None and bool(value) == truth

        return any(all(itertools.starmap(is_met, terms)) for terms in condition)


def conjunction(terms: list[tuple[Term, bool]]) -> Term:
    return joined("and", [term if truth or term is None else ("not", term) for term, truth in terms])


def kinship(first: str, second: str) -> int:
    return len(os.path.commonprefix([first.split("."), second.split(".")]))


def facts(build: Build) -> set[Any]:
    return {(name, part.shape, part.tied_to, part.counts) for name, part in build.parts.items()}


def constants(usual: Build, skewed: Build | None) -> set[Any]:
    """The names, sizes and tests that depend on the config in a way that their terms do not show."""
    doubted: set[Any] = set()
    for name, part in usual.parts.items():
        terms = (*part.shape, *part.counts)
        if skewed is None:
            doubted |= {(name, term) for term in terms if not isinstance(term, str)}
        elif other := skewed.parts.get(name):
            pairs = itertools.zip_longest(terms, (*other.shape, *other.counts))
            # A number alone may come from anywhere.
            doubted |= {(name, term) for term, same in pairs if term != same or not keys(term)}
        else:
            doubted.add(name)
    # A list that grows with the sizes may as well be shorter.
    for name in skewed.parts.keys() - usual.parts.keys() if skewed else ():
        for index in re.finditer(r"\.\d+\.", name):
            if not any(other.startswith(name[: index.end()]) for other in usual.parts):
                doubted |= {other for other in usual.parts if other.startswith(name[: index.start() + 1])}
                break
    for test, outcomes in usual.tracer.outcomes.items() if skewed else ():
        if skewed and skewed.tracer.outcomes.get(test, outcomes).keys() != outcomes.keys():
            doubted.add(test)
    return doubted


class Evidence:
    """Turns builds into conditions."""

    def __init__(
        self, builds: list[Build], unexplored: set[Test], disobeyed: set[str], opaque: dict[Test, int]
    ) -> None:
        self.builds = [(build, tests_of(build)) for build in builds]
        forms: dict[Test, set[Term]] = {}
        for each in builds:
            for test, outcomes in each.tracer.outcomes.items():
                forms.setdefault(test, set()).update(outcomes)

        def term_of(test: Test, terms: set[Term]) -> Term:
            term = next(iter(terms))
            is_option = isinstance(term, tuple) and term[0] == "option"
            is_known = len(terms) == 1 and not is_option and not keys(term) & disobeyed
            return term if is_known else ("?", opaque.setdefault(test, len(opaque)))

        self.terms = {test: term_of(test, terms) for test, terms in forms.items()}
        usual = [(self.terms[test], truth) for test, truth in self.builds[0][1].items() if test in unexplored]
        self.assumed = [(conjunction(usual), True)] if usual else []

    def entries(self) -> list[Entry]:
        names: list[str] = []
        for each, _ in self.builds:
            place = 0
            for name in each.parts:
                if name not in names:
                    # It goes after the whole of the module before it, of which this build may lack a part.
                    while 0 < place < len(names) and kinship(names[place - 1], names[place]) > kinship(
                        names[place - 1], name
                    ):
                        place += 1
                    names.insert(place, name)
                place = names.index(name) + 1
        return [self.entry(name) for name in names]

    def entry(self, name: str) -> Entry:
        parts = [each.parts[name] for each, _ in self.builds if name in each.parts]
        first = parts[0]
        first.counts = tuple(
            counts[0] if len(set(counts)) == 1 else None for counts in zip(*(it.counts for it in parts), strict=True)
        )
        lengths = sorted(((term, True) for term in set().union(*(it.lengths for it in parts))), key=str)
        when = [terms + lengths + self.assumed for terms in self.condition(lambda each: name in each.parts)]

        def variants(of: Callable[[Part], Any]) -> list[tuple[Condition, Any]]:
            def condition(value: Any) -> Condition:
                found = self.condition(lambda each: of(each.parts[name]) == value if name in each.parts else None)
                return [terms + self.assumed for terms in found]

            return [(condition(value), value) for value in dict.fromkeys(map(of, parts)) if value is not None]

        shapes = [([terms + lengths for terms in met], shape) for met, shape in variants(lambda part: part.shape)]
        is_optional = any(part.is_optional for part in parts) and not first.section
        return Entry(name, first, MAYBE if is_optional else when, shapes, variants(lambda part: part.tied_to))

    def condition(self, holds: Callable[[Build], bool | None]) -> Condition:
        """The fewest outcomes that tell the builds where something holds from those where it does not."""
        against = [tests for each, tests in self.builds if holds(each) is False]
        if not against:
            return ALWAYS
        found: list[dict[Test, bool]] = []
        for each, tests in self.builds:
            if not holds(each) or any(kept.items() <= tests.items() for kept in found):
                continue
            differing = [
                {test for test, truth in tests.items() if other.get(test, truth) != truth} for other in against
            ]
            kept = set(tests)
            # Those go first that no build shows to matter alone.
            for test in sorted(tests, key=lambda test: min((len(d) for d in differing if test in d), default=999))[
                ::-1
            ]:
                if all(len(kept & others) > (test in others) for others in differing):
                    kept.remove(test)
            found.append({test: truth for test, truth in tests.items() if test in kept})
        return [[(self.terms[test], truth) for test, truth in kept.items()] for kept in found]
