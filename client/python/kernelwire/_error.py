"""The one exception that the package raises."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import grpc

from kernelwire import proto

_CODES = {code.value[0]: code for code in grpc.StatusCode}
# gRPC has only these words for a call that it found no connection for.
_NO_CONNECTION = re.compile(
    "failed to connect to all addresses|errors resolving|DNS resolution failed|empty address list"
)


class Fault(NamedTuple):
    """One thing that is wrong with a request."""

    reason: str  # Stable, for programs: "INVALID_VALUE".
    field: str  # The path of the field at fault: "nodes[2].matmul.b".
    message: str


class Error(Exception):
    """A failed call.

    Only if `run_began` may the resident tensors that the call was to write have changed.
    If the server was only too busy, `retry_after` is how many seconds it asks to be left alone.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        faults: Iterable[Fault] = (),
        run_began: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.faults = tuple(faults)
        self.run_began = run_began
        self.retry_after = retry_after

    @property
    def reason(self) -> str:
        """The reason of the first fault, or "" if there is none."""
        return self.faults[0].reason if self.faults else ""

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def refusal(code: grpc.StatusCode, reason: str, message: str, field: str = "") -> Error:
    """An error of the client's own, with one fault."""
    return Error(code, message, [Fault(reason, field, message)])


def invalid(message: str, reason: str = "INVALID_VALUE") -> Error:
    """A mistake that shows before anything is sent."""
    return refusal(grpc.StatusCode.INVALID_ARGUMENT, reason, message)


def client_closed() -> Error:
    return Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")


def is_failure_to_connect(code: grpc.StatusCode, message: str) -> bool:
    """Whether the call never left the client."""
    return code == grpc.StatusCode.UNAVAILABLE and bool(_NO_CONNECTION.match(message))


def enum_value(prefix: str, name: str) -> int:
    """The wire number of a lower-case name: ("REDUCE_MODE", "sum") gives REDUCE_MODE_SUM."""
    if number := getattr(proto, f"{prefix}_{name}".upper(), 0):
        return int(number)
    values = getattr(proto, prefix.title().replace("_", "")).values[1:]
    known = ", ".join(value.name.removeprefix(f"{prefix}_").lower() for value in values)
    raise invalid(f"unknown {prefix.lower().replace('_', ' ')} {name!r}; expected one of {known}")


def from_stream_error(error: proto.Error) -> Error:
    faults = [Fault(fault.reason, fault.field, fault.message) for fault in error.faults]
    retry_after = error.retry_after_ms / 1000 if error.HasField("retry_after_ms") else None
    return Error(_CODES[error.code], error.message, faults, error.run_began, retry_after)


def from_rpc_error(error: grpc.RpcError) -> Error:
    message = error.details() or ""
    trailers = dict(iter(error.trailing_metadata() or ()))
    status = proto.RpcStatus.FromString(trailers.get("grpc-status-details-bin", b""))
    details = {detail.type_url.rpartition(".")[2]: detail.value for detail in status.details}
    info = proto.RpcErrorInfo.FromString(details.get("ErrorInfo", b""))
    violations = proto.RpcBadRequest.FromString(details.get("BadRequest", b"")).field_violations
    faults = [Fault(each.reason, each.field, each.description) for each in violations]
    if info.reason and not faults:
        faults = [Fault(info.reason, "", message)]
    # Without the server's word, as after a deadline or a lost connection, it may have begun.
    run_began = info.metadata.get("run_began") != "false"
    run_began &= not is_failure_to_connect(error.code(), message)
    pushback_ms = trailers.get("grpc-retry-pushback-ms")
    retry_after = None if pushback_ms is None else int(pushback_ms) / 1000
    return Error(error.code(), message, faults, run_began, retry_after)
