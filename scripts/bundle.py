"""Writes build/kernelwire.tar.xz. Start it as `./dev bundle [--checks]`.

Xz streams concatenate, and so do tar archives without an end marker. So each third-party library
is compressed once, slowly and well, and a later bundle only compresses what we built.
"""

import argparse
import hashlib
import io
import lzma
import os
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shipping import (
    BUILD,
    PROGRAMS,
    Files,
    libraries_of,
    licence_files,
    make_relocatable,
    source_files,
)

PRODUCT_MB, CHECKS_MB = 30, 35
PRODUCT_SOURCES = {
    "run": "scripts/bundled/run",
    "python": "client/python",
    "examples/load": "examples/load",
    "LICENSE": "LICENSE",
}
CHECKS_SOURCES = {"check": "scripts/bundled/check"} | {
    name: name
    for name in (
        *("tests", "examples", "bench", "docs", "proto"),
        *("README.md", "CONTRIBUTING.md", "pyproject.toml", "scripts/run-tests"),
    )
}
THOROUGH = {"id": lzma.FILTER_LZMA2, "preset": 6}
# The dictionary is larger than a program, so the code that they share is stored once.
QUICK = {"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 128 << 20}


def built_files(checks: bool) -> Files:
    if not checks:
        return PROGRAMS
    paths = [path for pattern in ("bin/*", "lib/*.so") for path in sorted(BUILD.glob(pattern))]
    return {str(path.relative_to(BUILD)): path for path in paths}


def archive(binaries: Files, others: Files) -> bytes:
    """Returns a tar archive without an end marker, with `binaries` stripped and relocatable."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar, tempfile.TemporaryDirectory() as scratch:
        for name, path in (binaries | others).items():
            content = make_relocatable(path, Path(scratch, path.name)) if name in binaries else path
            entry = tarfile.TarInfo(f"kernelwire/{name}")
            entry.size, entry.mtime = content.stat().st_size, int(path.stat().st_mtime)
            entry.mode = 0o755 if os.access(path, os.X_OK) else 0o644
            with content.open("rb") as file:
                tar.addfile(entry, file)
        return buffer.getvalue()  # Before closing writes the marker.


def compress_library(name: str, path: Path, cache: Path) -> bytes:
    stat = path.stat()
    key = hashlib.sha256(f"{name} {path} {stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()
    cached = cache / f"{key}.xz"
    if not cached.exists():
        filters = [{"id": lzma.FILTER_X86}, THOROUGH]
        partial = cached.with_suffix(f".{os.getpid()}")
        partial.write_bytes(lzma.compress(archive({name: path}, {}), filters=filters))
        partial.replace(cached)
    return cached.read_bytes()


def compress_ours(binaries: Files, sources: Files) -> bytes:
    end_marker = bytes(2 * tarfile.BLOCKSIZE)
    return lzma.compress(archive(binaries, sources) + end_marker, filters=[QUICK])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bundle")
    parser.add_argument("--checks", action="store_true", help="add tests, examples and benchmarks")
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    output = BUILD / "kernelwire.tar.xz"
    output.unlink(missing_ok=True)

    binaries = built_files(args.checks)
    libraries = libraries_of(binaries)
    sources = PRODUCT_SOURCES | (CHECKS_SOURCES if args.checks else {})
    texts = source_files(sources) | licence_files(libraries)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        ours = pool.submit(compress_ours, binaries, texts)
        theirs = [
            pool.submit(compress_library, name, path, args.cache)
            for name, path in libraries.items()
        ]
    bundle = b"".join(part.result() for part in [*theirs, ours])

    size_mb, limit_mb = len(bundle) / 1e6, CHECKS_MB if args.checks else PRODUCT_MB
    if size_mb >= limit_mb:
        sys.exit(f"dev: the bundle would take {size_mb:.1f} MB, and must stay under {limit_mb} MB")
    output.write_bytes(bundle)
    print(f"{os.path.relpath(output)}: {size_mb:.1f} MB")


if __name__ == "__main__":
    main()
