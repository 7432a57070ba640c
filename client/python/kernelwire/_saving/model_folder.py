"""Puts a saved model's files in place, so that a kill at any point leaves a whole model.

A save writes both files in a hidden draft folder. If the model's folder does not exist, the draft
lies beside it and is renamed to it. Otherwise the folder stays, with its mode, owner and mounts,
and the draft lies inside. Its files then move in by three renames, of which the second commits:

    the draft's weights          ->  weights.SHA256.safetensors
    the draft's model.json       ->  model.json
    weights.SHA256.safetensors   ->  weights.safetensors

SHA256 is the checksum in the new model.json, and servers look for weights under that name first.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from kernelwire._error import Error

MODEL_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"

_LOCK_FILE = ".commit.lock"
_DRAFT = re.compile(r"\..*\.[0-9a-f]{8}\.partial", re.DOTALL)
_PENDING_WEIGHTS = re.compile(r"weights\.[0-9a-f]{64}\.safetensors")
# How a file system says that it has no locks, or cannot sync a folder.
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """Gives the files for model.json and the weights, which count once the block has ended."""
    _check_replaceable(folder)
    _make_folder(folder.parent)
    for home in (folder.parent, folder):
        _remove_dead_drafts(home)
    with _draft(folder) as (draft, model):
        with (draft / WEIGHTS_FILE).open("wb") as weights:
            for name in (MODEL_FILE, WEIGHTS_FILE):
                _copy_permissions(folder / name, draft / name)
            yield model, weights
            for file in (model, weights):
                file.flush()
                os.fsync(file.fileno())
        if not _become(draft, folder):
            _move_in(draft, folder)


def _description(folder: Path) -> dict[str, Any]:
    """Is empty unless the folder has a saved model's model.json."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        fields = json.loads((folder / MODEL_FILE).read_bytes())
        if isinstance(fields, dict) and {"format_version", "graph"} <= fields.keys():
            return fields
    return {}


def _check_replaceable(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if _description(folder):
        names -= {MODEL_FILE, WEIGHTS_FILE}
    for name in sorted(names):
        if not (name == _LOCK_FILE or _DRAFT.fullmatch(name) or _PENDING_WEIGHTS.fullmatch(name)):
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
            if {path.name for path in draft.iterdir()} <= {MODEL_FILE, WEIGHTS_FILE}:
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
            (draft / WEIGHTS_FILE).replace(folder / _pending_name(draft))
            _sync_folder(folder)
            (draft / MODEL_FILE).replace(folder / MODEL_FILE)
        finally:
            try:
                _settle(folder)
            finally:
                (folder / _LOCK_FILE).unlink()


def _pending_name(folder: Path) -> str:
    return f"weights.{_description(folder).get('sha256')}.safetensors"


def _settle(folder: Path) -> None:
    """Gives the committed model's weights their usual name, and removes those of any other."""
    _sync_folder(folder)
    committed = _pending_name(folder)
    for path in list(folder.iterdir()):
        if path.name == committed:
            path.replace(folder / WEIGHTS_FILE)
        elif _PENDING_WEIGHTS.fullmatch(path.name):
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
