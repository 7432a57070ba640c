"""Runs a server and a gateway for one model, until either ends."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import grpc

import kernelwire as kw
from kernelwire._endpoint.conversion import Options, convert_once, is_saved_model, refuse_embedder
from kernelwire._endpoint.gateway import KEY_VARIABLE, Gateway, Port
from kernelwire._error import invalid
from kernelwire._local.server import Server
from kernelwire.models.encoders.recipe import SETTINGS_FILE

# With one server there is nothing to choose, and nowhere else to send a request.
_GATEWAY_FLAGS = [
    "--policy=round_robin",
    "--disable-circuit-breaker",
    "--worker-wedge-secs=3600",
    "--shutdown-grace-period-secs=3",
]
# They never reach the server, which therefore cannot refuse them.
_DROPPED = (
    "the gateway ignores logit_bias, a chat's min_tokens, and a completion's logprobs and best_of; "
    "a completion's suffix is only appended to its text"
)


def serve(
    model: str,
    options: Options,
    *,
    host: str,
    port: int,
    key: str,
    device: str,
    cache: Path,
    server_flags: Mapping[str, str],
    gateway_flags: Sequence[str],
) -> NoReturn:
    _refuse_addresses(gateway_flags)
    with contextlib.ExitStack() as stack:
        reserved = stack.enter_context(contextlib.closing(Port(host, port)))
        if not reserved.ip.is_loopback and not key:
            raise invalid(
                f"--host={host} is beyond loopback, where anyone who reaches the port could use "
                f"the model; set {KEY_VARIABLE} to the key that callers must send"
            )
        if is_saved_model(model):
            folder = _checked_saved_model(model, options)
        else:
            if _is_cpu(device):
                device = "cpu"  # Or the next server would say why once more.
                options = dataclasses.replace(options, dtype=options.dtype or "float32")
            folder = convert_once(model, cache, options)
        settings = {**server_flags, "model_dir": str(folder), "device": device}
        stack.enter_context(server := Server(settings, token=None))  # The gateway can present none.
        name = _check_served(server, folder)
        aliases = [] if name == model or "=" in model else [f"--model-alias={model}={name}"]
        flags = [*_GATEWAY_FLAGS, *aliases, *gateway_flags]
        stack.enter_context(gateway := Gateway(reserved, [server.address], flags, key))
        print(_DROPPED, file=sys.stderr)
        print(f"serving on {gateway.url}", flush=True)
        while True:
            for process in (server, gateway):
                if process.wait(0.1) is not None:
                    raise process.failure()


def _refuse_addresses(gateway_flags: Sequence[str]) -> None:
    """They would move the gateway from the address that was checked. smg takes abbreviations."""
    for name in (flag.partition("=")[0] for flag in gateway_flags):
        for own in ("--host", "--port"):
            if len(name) > len("--") and own.startswith(name):
                raise invalid(f"--gateway_flag cannot set {name}; use this command's own {own}")


def _is_cpu(device: str) -> bool:
    """Asks a server, so that a device that cannot be had costs no download."""
    with kw.serve(device=device) as client:
        return bool(client.server_info().device.kind == "cpu")


def _checked_saved_model(model: str, options: Options) -> Path:
    if Path(model, SETTINGS_FILE).exists():
        raise refuse_embedder(model)
    if given := [name for name, value in vars(options).items() if value is not None]:
        raise invalid(f"{model} is converted already, so --{given[0]} cannot change it")
    if not Path(model, "tokenizer.json").is_file():
        raise invalid(f"{model} has no tokenizer.json, which the gateway needs")
    return Path(model)


def _check_served(server: Server, folder: Path) -> str:
    """Returns the model's name. A gateway would wait for ever for a model that does not suit it."""
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/vllm.grpc.engine.VllmEngine/HealthCheck")(b"")
        except grpc.RpcError:
            problem = f"{folder} did not load as a language model"
            raise invalid("\n".join([problem, *server.output()])) from None
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (As the server, it follows no link.)
