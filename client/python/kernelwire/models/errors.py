"""The ways in which a checkpoint is refused."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import grpc

from kernelwire._error import Error, Fault


def unsupported(field: str, message: str) -> Error:
    """For a valid checkpoint that would run with a wrong result."""
    fault = Fault("UNSUPPORTED_MODEL", field, message)
    return Error(grpc.StatusCode.UNIMPLEMENTED, message, [fault])


def unavailable(message: str) -> Error:
    return Error(grpc.StatusCode.NOT_FOUND, message, [Fault("MODEL_UNAVAILABLE", "", message)])


def require(setting: str, value: Any, supported: Iterable[Any], place: str = "") -> None:
    """Refuses a value that is not implemented. `place` is the file that holds it."""
    if value not in (supported := list(supported)):
        message = f"{setting} is {value!r}; kernelwire.models supports {supported}"
        raise unsupported(setting, f"{place}: {message}" if place else message)
