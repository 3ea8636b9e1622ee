"""The ranks that follow one run.

They speak through the process group's store. A collective would hang if some ranks did not take part, so those are
only for ranks that are known to keep in step.
"""

from __future__ import annotations

import functools
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

_SECONDS_TO_ARRIVE = 20
_SECONDS_TO_WORK = 3600
_numbers: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)


def _world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


class Team:
    def __init__(self, kind: str | None = None) -> None:
        """With no `kind`, it is this process alone."""
        is_shared = kind is not None and distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if is_shared else 0
        self.members = list(range(distributed.get_world_size())) if is_shared else [0]
        self._store: Any = None
        self._topics = itertools.count()
        if len(self.members) > 1:
            store = distributed.distributed_c10d._get_default_store()
            self._store = distributed.PrefixStore(f"ckpt_audit/{kind}/{next(_numbers[str(kind)])}", store)
            self._store.set(f"joined/{self.rank}", "")

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether every rank of the process group is a member. All that are get the same answer."""
        return len(self._present("joined")) == _world_size()

    def those_here(self) -> Team:
        """The ranks that get this far soon. Each calls it at the same point."""
        here, topic = Team(), f"here/{next(self._topics)}"
        here.rank, here.members = self.rank, [self.rank]
        if self._store is not None and self.is_complete:
            self._store.set(f"{topic}/{self.rank}", "")
            if self.rank in (present := self._present(topic)):
                here.members, here._store = present, distributed.PrefixStore(f"{topic}/", self._store)
        vars(here)["is_complete"] = len(here.members) == _world_size()
        return here

    def exchange(self, value: Any = None) -> dict[int, Any]:
        """What each member gives. One that has gone is left out."""
        values, topic = {self.rank: value}, f"said/{next(self._topics)}"
        if len(self.members) > 1:
            try:
                self._store.set(f"{topic}/{self.rank}", json.dumps(value))
                for rank in self._await(topic, _SECONDS_TO_WORK):
                    values[rank] = json.loads(self._store.get(f"{topic}/{rank}"))
                # The first rank may hold the store, and may be about to exit.
                self._store.set(f"{topic}/read/{self.rank}", "")
                self._await(f"{topic}/read", _SECONDS_TO_ARRIVE)
            except RuntimeError:
                pass
        return dict(sorted(values.items()))

    def by_first(self, task: Callable[[], Any]) -> Any:
        first = self.members[0]
        return self.exchange(task() if self.rank == first else None).get(first)

    def any(self, flags: Tensor) -> Tensor:
        """Whether any rank has each flag set. It is a collective, and does not wait for a GPU."""
        if len(self.members) == 1 or not self.is_complete:
            return flags
        counts = flags.to(distributed.distributed_c10d._get_object_coll_device() if flags.is_cpu else flags.device)
        counts = counts.to(torch.int32)
        distributed.all_reduce(counts)
        return counts > 0

    def _present(self, topic: str) -> list[int]:
        if self._store is None:
            return self.members
        deadline, decision = time.monotonic() + _SECONDS_TO_ARRIVE, f"{topic}/decided"
        while not self._store.check([decision]) and time.monotonic() < deadline:
            if self._await(topic, 0) == self.members:
                break
            time.sleep(0.01)
        # The first to decide does so for all.
        return list(json.loads(self._store.compare_set(decision, "", json.dumps(self._await(topic, 0)))))

    def _await(self, topic: str, seconds: float) -> list[int]:
        deadline, pause = time.monotonic() + seconds, 0.001
        while not self._store.check([f"{topic}/{rank}" for rank in self.members]):
            if time.monotonic() >= deadline:
                return [rank for rank in self.members if self._store.check([f"{topic}/{rank}"])]
            time.sleep(pause := min(0.2, pause * 1.5))
        return self.members
