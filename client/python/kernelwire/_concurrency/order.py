"""Makes a thread see its own work on resident tensors in the order in which it asked for it.

Separate RPCs may reach the server in any order. So work that goes on after its caller has returned,
such as a streamed call or the rest of an interrupted write, is recorded here, and the thread's next
use of the same tensors waits for it.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kernelwire._concurrency.task import Event, wait_or_raise


class Access(NamedTuple):
    """The ids of the resident tensors and bound plans that some work uses."""

    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()

    def conflicts_with(self, other: Access) -> bool:
        return not (
            self.writes.isdisjoint(other.writes)
            and self.writes.isdisjoint(other.reads)
            and self.reads.isdisjoint(other.writes)
        )


def reading(*ids: str) -> Access:
    return Access(reads=frozenset(ids))


def writing(*ids: str) -> Access:
    return Access(writes=frozenset(ids))


class _Unfinished(threading.local):
    def __init__(self) -> None:
        # For each queue, the end of the latest work with each access, oldest first.
        self.queues: dict[object, OrderedDict[Access, Event]] = {}


_unfinished = _Unfinished()


def record(queue: object, accesses: Sequence[Access], ended: Event) -> None:
    """`queue` stands for a sequence of work that keeps its own order, as a stream does."""
    for access in accesses:
        ends = _unfinished.queues.setdefault(queue, OrderedDict())
        ends[access] = ended
        ends.move_to_end(access)


async def wait(accesses: Sequence[Access], timeout: float | None, queue: object = None) -> None:
    """Waits for the thread's work that conflicts with these, except for what is in `queue`."""
    conflicts = []
    for other, ends in list(_unfinished.queues.items()):
        while ends and next(iter(ends.values())).is_set():
            ends.popitem(last=False)
        if not ends:
            del _unfinished.queues[other]
        elif other is not queue:
            conflicts += [end for e, end in ends.items() if any(map(e.conflicts_with, accesses))]
    for ended in reversed(conflicts):
        await wait_or_raise(ended, timeout, run_began=False)
