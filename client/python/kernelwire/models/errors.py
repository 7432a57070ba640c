"""The ways in which a checkpoint is refused."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import grpc

from kernelwire._error import Error, refusal


def unsupported(field: str, message: str) -> Error:
    """For a valid checkpoint that would run with a wrong result."""
    return refusal(grpc.StatusCode.UNIMPLEMENTED, "UNSUPPORTED_MODEL", message, field)


def unavailable(message: str) -> Error:
    return refusal(grpc.StatusCode.NOT_FOUND, "MODEL_UNAVAILABLE", message)


def require(setting: str, value: Any, supported: Iterable[Any], place: str = "") -> None:
    """Refuses a value that is not implemented. `place` is the file that holds it."""
    if value not in (supported := list(supported)):
        message = f"{setting} is {value!r}; kernelwire.models supports {supported}"
        raise unsupported(setting, f"{place}: {message}" if place else message)
