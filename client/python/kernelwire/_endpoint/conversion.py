"""Turns a checkpoint into a saved model that a gateway can serve, and keeps those in a cache."""

from __future__ import annotations

import dataclasses
import fcntl
import hashlib
import json
import os
import sys
from pathlib import Path

import kernelwire as kw
from kernelwire._error import invalid
from kernelwire.models import Checkpoint, LanguageModel
from kernelwire.models.quantization import Quantization


@dataclasses.dataclass(frozen=True)
class Options:
    """As `LanguageModel` takes them."""

    dtype: str | None = None
    quantize: Quantization | None = None
    cache_dtype: str | None = None
    cache_tokens: int | None = None


def is_saved_model(source: str) -> bool:
    return Path(source, "model.json").is_file()


def refuse_embedder(source: str) -> kw.Error:
    return invalid(
        f"{source} is an encoder, and the gateway would embed a list of texts as one text; "
        "serve it to kernelwire's own clients, with Encoder.save and kernelwire-server"
    )


def convert(source: str, folder: Path, options: Options) -> None:
    checkpoint = Checkpoint(source)
    if checkpoint.has("modules.json"):
        raise refuse_embedder(source)
    checkpoint.path("tokenizer.json")  # The gateway needs it.
    LanguageModel(None, source, **dataclasses.asdict(options)).save(folder)


def convert_once(source: str, cache: Path, options: Options) -> Path:
    """Returns the saved model. It is made anew when the checkpoint or this package has changed."""
    is_local = Path(source).is_dir()
    origin = os.path.abspath(source) if is_local else source  # noqa: PTH100 (Keeps a link's name.)
    key = hashlib.sha256(repr((origin, options)).encode()).hexdigest()[:16]
    folder, stamp_file = cache / key / Path(origin).name.lstrip("."), cache / key / ".source"
    # A hub's snapshot is named after its commit.
    version = _listing(Path(source)) if is_local else Checkpoint(source).folder.name
    stamp = json.dumps([origin, version, _package_digest()])

    stamp_file.parent.mkdir(parents=True, exist_ok=True)
    with stamp_file.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if file.read() != stamp or not is_saved_model(str(folder)):
            print(f"converting {source} into {folder}", file=sys.stderr)
            file.truncate(0)
            convert(source, folder, options)
            file.write(stamp)
    return folder


def _package_digest() -> str:
    """The version would not do, since every install from source between two releases has one."""
    sources = sorted(Path(kw.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
