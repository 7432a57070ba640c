"""Puts a Hugging Face language model behind OpenAI's API. Needs `pip install kernelwire[serve]`."""

import argparse
import importlib.util
import logging
import os
import signal
import sys
from pathlib import Path

from kernelwire import Error
from kernelwire._endpoint.gateway import KEY_VARIABLE
from kernelwire._local.server import ACCESS_FLAGS


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 0 to 65535")
    return int(text)


def _server_flag(text: str) -> tuple[str, str]:
    name, equals, value = text.lstrip("-").partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no value; expected --NAME=VALUE")
    if name in (*ACCESS_FLAGS, "model_dir", "device"):
        raise argparse.ArgumentTypeError(f"this command sets the server's --{name} itself")
    return name, value


def _parser() -> argparse.ArgumentParser:
    converting = argparse.ArgumentParser(add_help=False)
    converting.add_argument("model", help="a hub name or a folder")
    converting.add_argument("--dtype", help="of the weights; by default the checkpoint's 16 bits")
    converting.add_argument("--quantize", help="the layers' weights, to int4, fp8 or mxfp4")
    converting.add_argument("--cache_dtype", help="of the KV cache, such as fp8_e4m3")
    converting.add_argument("--cache_tokens", type=int, help="by default what fits in memory")

    parser = argparse.ArgumentParser(prog="python -m kernelwire", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        parents=[converting],
        help="run a server and a gateway for a checkpoint or a saved model",
        epilog=f"Callers must send the key in {KEY_VARIABLE}, if that is set.",
    )
    serve.add_argument("--port", type=_port, default=8000, help="8000 by default; 0 picks one")
    serve.add_argument("--host", default="127.0.0.1", help="beyond loopback, it needs a key")
    serve.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelwire", "models")
    serve.add_argument("--cache_dir", type=Path, default=cache, help="for converted models")
    serve.add_argument(
        "--server_flag",
        action="append",
        type=_server_flag,
        default=[],
        metavar="FLAG",
        help="for kernelwire-server, as in --server_flag=--metrics_listen=127.0.0.1:9090; repeats",
    )
    serve.add_argument(
        "--gateway_flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for `smg launch`, as in --gateway_flag=--tool-call-parser=qwen; repeats",
    )
    convert = commands.add_parser("convert", parents=[converting], help="write a saved model")
    convert.add_argument("folder", type=Path, help="to write; its name becomes the model's")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    from kernelwire._endpoint.conversion import Options, convert
    from kernelwire._endpoint.serve import serve

    options = Options(
        arguments.dtype, arguments.quantize, arguments.cache_dtype, arguments.cache_tokens
    )
    if arguments.command == "convert":
        convert(arguments.model, arguments.folder, options)
        return
    serve(
        arguments.model,
        options,
        host=arguments.host,
        port=arguments.port,
        key=os.environ.get(KEY_VARIABLE, ""),
        device=arguments.device,
        cache=arguments.cache_dir,
        server_flags=dict(arguments.server_flag),
        gateway_flags=arguments.gateway_flag,
    )


def main() -> None:
    arguments = _parser().parse_args()
    is_serving = arguments.command == "serve"
    if not all(map(importlib.util.find_spec, ["tokenizers", *["smg"] * is_serving])):
        sys.exit("this needs further packages: install kernelwire with its `serve` extra")
    logging.basicConfig(format="%(name)s: %(message)s")
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        _run(arguments)
    except KeyboardInterrupt:
        sys.exit(0 if is_serving else "interrupted")
    except Error as error:
        sys.exit(error.message)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
