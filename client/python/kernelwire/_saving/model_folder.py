"""Puts a saved model's files in place, so that a kill at any point leaves a whole model.

A save writes its files in a hidden draft folder. If the model's folder does not exist, the draft
lies beside it and is renamed to it. Otherwise the folder stays, with its mode, owner and mounts,
and the draft lies inside. Its files then move in by three renames, of which the second commits:

    the draft's weights          ->  weights.SHA256.safetensors
    the draft's model.json       ->  model.json
    weights.SHA256.safetensors   ->  weights.safetensors

SHA256 is the checksum in the new model.json, and servers look for weights under that name first.
Further files, such as a tokenizer, move in with the weights, by way of NAME.SHA256.pending. Those
that only the old model has take that name, with the old checksum, before the commit.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from kernelwire._error import Error, invalid

MODEL_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"

_LOCK_FILE = ".commit.lock"
_DRAFT = re.compile(r"\..*\.[0-9a-f]{8}\.partial", re.DOTALL)
_PENDING = re.compile(r"weights\.[0-9a-f]{64}\.safetensors|.+\.[0-9a-f]{64}\.pending")
_FILE_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
# How a file system says that it has no locks, or cannot sync a folder.
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


def check_file_name(name: str) -> None:
    if name in (MODEL_FILE, WEIGHTS_FILE) or _PENDING.fullmatch(name):
        raise invalid(f"a saved model needs the name {name!r} for a file of its own")
    if not _FILE_NAME.fullmatch(name):
        raise invalid(f"a file is named {name!r}; expected a plain name such as 'tokenizer.json'")


@contextlib.contextmanager
def replacing(folder: Path, files: Mapping[str, bytes]) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """Gives the files for model.json and the weights, which count once the block has ended.

    That model.json must list the further `files`.
    """
    _check_replaceable(folder)
    _make_folder(folder.parent)
    for home in (folder.parent, folder):
        _remove_dead_drafts(home)
    with _draft(folder) as (draft, model):
        with (draft / WEIGHTS_FILE).open("wb") as weights:
            for name in (MODEL_FILE, WEIGHTS_FILE):
                _copy_permissions(folder / name, draft / name)
            yield model, weights
            _sync_file(model)
            _sync_file(weights)
        # These come after model.json, by which the next save knows them in a dead draft.
        for name, content in files.items():
            with (draft / name).open("wb") as file:
                _copy_permissions(folder / name, draft / name)
                file.write(content)
                _sync_file(file)
        if not _become(draft, folder):
            _move_in(draft, folder)


def _description(folder: Path) -> dict[str, Any]:
    """Is empty unless the folder has a saved model's model.json."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        fields = json.loads((folder / MODEL_FILE).read_bytes())
        if isinstance(fields, dict) and {"format_version", "graph"} <= fields.keys():
            return fields
    return {}


def _contents(folder: Path) -> list[str]:
    """The names of the model's files, other than model.json."""
    listed = _description(folder).get("file_sha256")
    return [WEIGHTS_FILE, *filter(_FILE_NAME.fullmatch, listed if isinstance(listed, dict) else ())]


def _check_replaceable(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if _description(folder):
        names -= {MODEL_FILE, *_contents(folder)}
    for name in sorted(names):
        if not (name == _LOCK_FILE or _DRAFT.fullmatch(name) or _PENDING.fullmatch(name)):
            message = (
                f"{folder} holds {name!r}, which is not a saved model's; choose another folder"
            )
            raise Error(grpc.StatusCode.ALREADY_EXISTS, message)


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new draft, and its model.json, whose lock tells other saves that this one is alive."""
    model = None
    while model is None:  # Until it is locked, another save may take the draft for a dead one.
        home = folder if folder.exists() else folder.parent
        draft = home / f".{folder.name[:50]}.{secrets.token_hex(4)}.partial"
        draft.mkdir()
        with contextlib.suppress(FileNotFoundError):
            model = _lock(draft / MODEL_FILE)
    with model:
        try:
            yield draft, model
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _remove_dead_drafts(home: Path) -> None:
    for draft in home.glob(".*.partial"):
        if not _DRAFT.fullmatch(draft.name) or draft.is_symlink():
            continue
        with contextlib.suppress(OSError):  # It is alive, gone, or another user's.
            if {path.name for path in draft.iterdir()} <= {MODEL_FILE, *_contents(draft)}:
                with _lock_if_free(draft / MODEL_FILE):
                    shutil.rmtree(draft)


def _become(draft: Path, folder: Path) -> bool:
    """Renames the draft to a folder that does not exist, unless another save is faster."""
    if folder.exists():
        return False
    _sync_folder(draft)
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    _sync_folder(folder.parent)
    return True


def _move_in(draft: Path, folder: Path) -> None:
    with _lock(folder / _LOCK_FILE):
        try:
            _check_replaceable(folder)
            if any(_PENDING.fullmatch(path.name) for path in folder.iterdir()):
                _settle(folder)  # Finishes a save that was killed.
            arriving = _pending_names(draft)
            for name, pending in arriving.items():
                (draft / name).replace(folder / pending)
            for name, pending in _pending_names(folder).items():
                if name not in arriving:
                    with contextlib.suppress(FileNotFoundError):
                        (folder / name).replace(folder / pending)
            _sync_folder(folder)
            (draft / MODEL_FILE).replace(folder / MODEL_FILE)
        finally:
            try:
                _settle(folder)
            finally:
                (folder / _LOCK_FILE).unlink()


def _pending_names(folder: Path) -> dict[str, str]:
    """By the usual name of each of the model's contents."""
    sha256 = _description(folder).get("sha256")
    names = {name: f"{name}.{sha256}.pending" for name in _contents(folder)}
    return names | {WEIGHTS_FILE: f"weights.{sha256}.safetensors"}


def _settle(folder: Path) -> None:
    """Gives the committed model's files their usual names, and removes those of any other."""
    _sync_folder(folder)
    committed = {pending: name for name, pending in _pending_names(folder).items()}
    for path in list(folder.iterdir()):
        if path.name in committed:
            path.replace(folder / committed[path.name])
        elif _PENDING.fullmatch(path.name):
            path.unlink()
    _sync_folder(folder)


def _lock(path: Path) -> BinaryIO:
    """Opens or creates a file, and locks it until it is closed. Its holder may remove it."""
    import fcntl  # Nothing else in the client needs POSIX.

    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("ab"))
            with _if_supported():
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    stack.pop_all()
                    return file


@contextlib.contextmanager
def _lock_if_free(path: Path) -> Iterator[None]:
    """Keeps `_lock` waiting, or raises OSError if that came first. The file may be read-only."""
    import fcntl

    with os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def _copy_permissions(old: Path, new: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        status = old.stat()
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
        with contextlib.suppress(PermissionError), _if_supported():
            shutil.copymode(old, new)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Makes the names in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with _if_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
