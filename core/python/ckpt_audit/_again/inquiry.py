"""All that is found out about a step that broke: the operation, the rows, and what each fix does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _recipe
from .._check import Auditor
from .._credentials import describe
from .._folder import to_json
from .._follow import loader
from .._follow.observer import Seen
from .._follow.tape import Pass
from .._follow.wrappers import muted
from .._ranks.alone import alone
from .._ranks.team import Team
from .._ranks.whole import Whole
from .._subject import Subject
from .._tensors import count_non_finite, size_of
from .._trace import Trace
from . import program
from .bench import Bench, Cast, Settings
from .locate import Found, attempt, locate
from .program import Choice
from .rows import Search
from .trial import Measured, Step, Trial


@dataclass
class Findings:
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the manifest."""
    left_out: list[str] = field(default_factory=list)
    trace: Trace | None = None
    leader: int = 0
    """The rank that keeps the whole step."""
    non_finite_after: dict[str, int] = field(default_factory=dict)
    """What the update would have left, if it was stopped."""

    def to_json(self) -> dict[str, Any]:
        return self.facts | ({"left_out": self.left_out} if self.left_out else {})


def inquire(
    subject: Subject,
    seen: Seen,
    passes: Sequence[Pass],
    team: Team,
    then: Callable[[Subject, Findings], None] | None,
    has_raised: bool = False,
    tries_fixes: bool = True,
    has_sound_gradients: bool = False,
) -> Findings:
    """Every member of the team calls it. `then` is given the model while it is whole."""
    findings = Findings(leader=team.rank)
    named = ((name, it.grad) for name, it in subject.trainable().items() if it.grad is not None)
    if spoilt := count_non_finite(named) or count_non_finite(("its shard", it) for it in subject.gradients()):
        findings.facts["non_finite_gradients"] = spoilt
    with muted(), _made_whole(subject, team) as (plain, whole):
        inquiry = Inquiry(plain, seen, passes, findings, has_raised)
        if not plain.is_sharded:
            inquiry.find_line()
        elif team.is_complete and not has_raised:
            findings.left_out.append("the backward pass, the rows and fixes (the gathered model would not fit)")
            inquiry.find_line_together(team)
        else:
            findings.left_out.append("running the step again (the other ranks, which hold its weights, did not stop)")

        said = team.exchange(inquiry.found and inquiry.found.is_for_want_of_labels)
        if has_sound_gradients and False not in said.values():
            findings.facts["is_harmless"], tries_fixes = True, False
        at_fault = [rank for rank, it in said.items() if it is False] or [rank for rank, it in said.items() if it]
        findings.leader = (at_fault or team.members)[0]
        if len(team.members) > 1:
            findings.facts["ranks_at_fault"] = at_fault or [findings.leader]
        leads = team.rank == findings.leader
        if whole is not None and tries_fixes and not whole.gather_state(plain, leads):
            findings.left_out.append("the optimizer's state (it would not fit), so updates start afresh")
        if leads and not plain.is_sharded:
            inquiry.find_rows()
            if tries_fixes:
                inquiry.try_fixes()
        if then is not None:
            then(plain, findings)
    return findings


@contextlib.contextmanager
def _made_whole(subject: Subject, team: Team) -> Iterator[tuple[Subject, Whole | None]]:
    whole = Whole(subject, team) if subject.is_sharded and team.is_complete else None
    if whole is None or not whole.fits(for_passes=True):
        yield subject, None
    else:
        with whole.gathered(for_passes=True) as plain:
            yield plain, whole


class Inquiry:
    def __init__(
        self,
        subject: Subject,
        seen: Seen,
        passes: Sequence[Pass],
        findings: Findings,
        has_raised: bool = False,
        with_rows: Sequence[Pass] | None = None,
    ) -> None:
        """`with_rows` is the same step in a form that shows its batch, if the passes are a function that hides it."""
        self.found: Found | None = None
        self._subject, self._findings, self._has_raised = subject, findings, has_raised
        self._passes = [it for it in passes if it.entries]
        self._with_rows = list(with_rows or self._passes)
        self._seen = seen
        self._loss_scale = None if seen.loss_scale is None else seen.loss_scale.item()
        self._lost = max(0, seen.backward_passes - len(seen.passes))
        self._repeats = False
        self._reference: tuple[Settings, Measured] | None = None
        self._can_run = bool(self._passes)
        if self._lost:
            findings.left_out.append(f"the step's first {self._lost} micro-batches (too large to keep)")
        if not self._passes:
            findings.left_out.append("running the step again (none of its passes could be followed)")

    # These are made within an attempt, since any model can be odd.
    @functools.cached_property
    def _cast(self) -> Cast:
        return Cast(self._subject, [*self._passes, *self._with_rows])

    @functools.cached_property
    def _observed(self) -> Settings:
        return _recipe.observe(self._subject, self._seen)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[Bench]:
        with alone(), Bench(self._cast, self._observed, {}).set_up(is_for_update=False) as bench:
            yield bench

    def find_line(self) -> None:
        findings = self._findings
        if not self._can_run:
            return
        self._can_run = False
        with attempt("running the step again", findings.left_out), self._as_it_was() as bench:
            findings.trace = Trace(self._subject)
            findings.trace.start()
            try:
                self._note(locate(bench, self._passes, trace=findings.trace, has_raised=self._has_raised), bench)
            finally:
                findings.trace.stop()
            self._can_run = True

    def find_line_together(self, team: Team) -> None:
        """Through the wrappers, forward only. Every rank has to make the same calls."""
        calls = [sum(entry.is_call for entry in found.entries) for found in self._passes]
        if calls and all(theirs == calls for theirs in team.exchange(calls).values()):
            bench = Bench(self._cast, self._observed, {})
            with attempt("running the step again", self._findings.left_out), bench.set_up_as_it_is():
                each = [locate(bench, [found], is_forward_only=True) for found in self._passes]
                found = next((dataclasses.replace(it, micro_batch=at) for at, it in enumerate(each) if it), None)
                self._note(found, bench)

    def _note(self, found: Found | None, bench: Bench) -> None:
        self.found = found
        if found is not None:
            self._findings.facts["origin"] = found.to_json(bench) | {"micro_batch": found.micro_batch + self._lost + 1}

    def find_rows(self) -> None:
        if self.found is None or not self._can_run or (self.found.given or {}).get("kind") in ("weight", "buffer"):
            return
        with attempt("the rows", self._findings.left_out), self._as_it_was() as bench:
            rows, self._repeats = name_rows(bench, self._with_rows, self.found, 1.0)
            self._findings.facts["origin"] |= rows

    def try_fixes(self, fix: Sequence[str] | None = None) -> None:
        """With `fix`, which may be empty, the step as it is counts as a result even if it is finite."""
        findings = self._findings
        trials: list[dict[str, Any]] = []
        if not self._can_run or self.found is not None and self.found.origin.result is None:
            return
        is_partly_known = any(it.has_gap for it in self._passes) or not self._has_raised and not self._passes[0].roots
        if is_partly_known and self._subject.optimizers:
            findings.left_out.append("fixes (part of the loss comes from code that cannot be followed)")
            return
        with attempt("fixes", findings.left_out), alone():
            baseline = self._measure({}, is_judged=False)
            if baseline.fault is None and fix is None:
                return
            findings.non_finite_after = baseline.non_finite_after
            findings.facts |= {"sizes": sizes_of(self._subject), "trials": trials}
            trials.append({"change": {}, **baseline.to_json()})
            del baseline
            about = {"recipe": {**self._observed, **self._of_optimizer()}, **findings.facts}
            options = [f"--fix={assignment}" for assignment in fix or ()]
            while asked := Auditor().ask("next-fix", *options, about=to_json(about)):
                trials.append({"change": asked["change"], **self._judged(asked["change"], asked["reference"])})

    def _of_optimizer(self) -> dict[str, Any]:
        group = next(iter(self._subject.groups()), {})
        return {key: group[key] for key in ("lr", "eps") if isinstance(group.get(key), float)}

    def _judged(self, change: Settings, reference: Settings) -> dict[str, Any]:
        try:
            measured = self._measure(change, is_judged=True)
            if measured.fault is not None:
                return measured.to_json()
            if self._reference is None or self._reference[0] != reference:
                self._reference = None
                self._reference = reference, self._measure(reference, is_judged=True, is_reference=True)
            notes = ["the dropped rows' places were filled with other rows"] * ("drop_rows" in change and self._repeats)
            return measured.to_json(self._reference[1]) | {"notes": notes}
        except Exception as error:
            return {"refusal": str(error) if isinstance(error, (MemoryError, LookupError)) else describe(error)}

    def _measure(self, change: Settings, is_judged: bool, is_reference: bool = False) -> Measured:
        bench = Bench(self._cast, self._observed, change, is_reference)
        if unknown := bench.unmatched():
            raise LookupError(f"no module or class of the step is called {unknown[0]}")
        dropped, choices, first = set(change.get("drop_rows") or ()), [], 1
        passes = self._with_rows if dropped else self._passes
        if any(found.has_gap for found in passes):
            raise LookupError("part of the loss comes from code that cannot be followed")
        for found in passes:
            size = program.row_count(found) if dropped else 0
            kept = tuple(row for row in range(size) if first + row not in dropped)
            choices.append(None if len(kept) == size else Choice(kept, self._repeats))
            first += size
        if max(dropped, default=0) >= first:
            raise LookupError(f"the step has {first - 1} rows that can be told apart")
        step = Step(passes, choices)
        if not any(step.parts()):
            raise LookupError("no row would be left")
        with torch.enable_grad():
            return Trial(bench, self._loss_scale).run([step], 1, is_judged)


def name_rows(bench: Bench, passes: Sequence[Pass], fault: Found, scale: float) -> tuple[dict[str, Any], bool]:
    """The origin's fields about rows, which count from 1 through the step, and whether rows have to be repeated."""
    sizes = [program.row_count(it) for it in passes]
    rows: list[int] = []
    in_dataset: list[int | None] = []
    repeats = False
    for at, found in enumerate(passes):
        # A later micro-batch may have the same fault, and has to go too.
        if at > fault.micro_batch and not fault.origin.is_like(_origin_in(bench, found, scale)):
            continue
        if at >= fault.micro_batch and sizes[at]:
            search = Search(bench, found, fault, scale)
            culprits = search.culprits()
            indices = loader.indices_of(program.data_of(found), sizes[at])
            rows += [sum(sizes[:at]) + row + 1 for row in culprits]
            in_dataset += [indices[row] if indices else None for row in culprits]
            repeats |= search.repeats
    named = {"rows": rows, "row_count": sum(sizes)} if rows else {}
    return named | ({"dataset_rows": in_dataset} if rows and None not in in_dataset else {}), repeats


def _origin_in(bench: Bench, found: Pass, scale: float) -> Any:
    fault = locate(bench, [found], scale, has_raised=True)
    return fault and fault.origin


def sizes_of(subject: Subject) -> dict[str, int]:
    trainable, frozen = subject.trainable().values(), subject.frozen().values()
    return {
        "trainable_tensors": len(trainable),
        "trainable_values": sum(it.numel() for it in trainable),
        "frozen_tensors": len(frozen),
        "frozen_bytes": sum(map(size_of, frozen)),
    }
