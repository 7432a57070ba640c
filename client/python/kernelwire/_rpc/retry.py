"""Whether a failed call is repeated, and when."""

from __future__ import annotations

import enum
import random
import time

import grpc

from kernelwire._error import Error

_FIRST_BACKOFF_SECONDS = 0.002
_LONGEST_BACKOFF_SECONDS = 0.5
# What gRPC makes of a stream that a proxy resets or a dying server abandons.
_DROPPED = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED)
# A program that seeds `random` gets the same numbers however often its calls are repeated.
_JITTER = random.SystemRandom()


class Idempotence(enum.Enum):
    """What follows if a call runs twice. One that the server refused may always be repeated."""

    NONE = enum.auto()  # It makes or changes something.
    HOUSEKEEPING = enum.auto()  # Nothing, but it is not worth waiting out an outage for.
    READ_ONLY = enum.auto()  # Nothing, but only the lease's replica can answer it.
    STATELESS = enum.auto()  # Nothing, and any replica can answer it.


def is_outage(error: Error) -> bool:
    """Whether the server is out of service or out of reach, as opposed to minding the request."""
    return error.code == grpc.StatusCode.UNAVAILABLE or (
        error.code in _DROPPED and not error.faults
    )


class Retry:
    """For one call. No attempt starts after `deadline`, or `patience` past the first failure."""

    def __init__(self, idempotence: Idempotence, patience: float, deadline: float) -> None:
        self._idempotence = idempotence
        self._patience = patience
        self._deadline = deadline
        self._backoff = _FIRST_BACKOFF_SECONDS

    def pause_after(self, error: Error) -> float | None:
        """The seconds until the next attempt, or None if there is to be none."""
        if error.retry_after is None:
            is_safe = not error.run_began or self._idempotence is not Idempotence.NONE
            if not (is_outage(error) and is_safe) or self._idempotence is Idempotence.HOUSEKEEPING:
                return None
        elif error.retry_after < 0:  # By gRPC's convention, that forbids a retry.
            return None
        now = time.monotonic()
        self._deadline = min(self._deadline, now + self._patience)
        # Calls that failed together should not come back together.
        pause = max(self._backoff, error.retry_after or 0) * _JITTER.uniform(1, 1.5)
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)
        return pause if now + pause < self._deadline else None
