"""Writes the client's and the server's wheels. Start it as `./dev wheel`."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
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

LIMIT_MB = 100
# Where NVIDIA's wheel puts cuBLASLt, as seen from kernelwire_server/bin/.
CUBLAS_FOLDER = "../../nvidia/cu13/lib"


def copy_files(files: Files, folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)


def build(project: Path, *options: str) -> Path:
    """Returns the project's wheel. `options` are those of setuptools' bdist_wheel."""
    pip = [sys.executable, "-m", "pip", "--isolated", "--quiet", "wheel", "--no-cache-dir"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    settings = [f"--config-settings=--build-option={option}" for option in options]
    subprocess.run([*pip, *offline, *settings, "."], cwd=project, check=True)
    [wheel] = project.glob("*.whl")
    return wheel


def manylinux_tag(binaries: Files) -> str:
    """Names the newest glibc that `binaries` ask for. They take nothing else from the host.

    `auditwheel show` names a later one, since it counts the wheel's own libstdc++ as the host's.
    """
    headers = subprocess.check_output(["objdump", "-p", *binaries.values()], text=True)
    minor = max(map(int, re.findall(r"\bGLIBC_2\.(\d+)", headers)))
    return f"manylinux_2_{minor}_x86_64"


def client_wheel(project: Path) -> Path:
    copy_files(source_files({".": "client/python"}), project)
    return build(project)


def server_wheel(project: Path, version: str) -> Path:
    libraries = libraries_of(PROGRAMS)
    sources = source_files({".": "server/wheel", "LICENSE": "LICENSE"})
    copy_files(sources | licence_files(libraries), project)
    (project / "VERSION").write_text(version)
    binaries = PROGRAMS | libraries
    for name, path in binaries.items():
        copy = project / "kernelwire_server" / name
        copy.parent.mkdir(exist_ok=True)
        make_relocatable(path, copy, CUBLAS_FOLDER)
    return build(project, f"--plat-name={manylinux_tag(binaries)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel")
    parser.add_argument(
        "--output", type=Path, default=BUILD / "dist", help="the folder to write to"
    )
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for pattern in ("kernelwire-*.whl", "kernelwire_server-*.whl"):
        for stale in args.output.glob(pattern):
            stale.unlink()

    with tempfile.TemporaryDirectory() as scratch:
        client = client_wheel(Path(scratch, "client"))
        server = server_wheel(Path(scratch, "server"), version=client.name.split("-")[1])
        for wheel in (client, server):
            size_mb = wheel.stat().st_size / 1e6
            if size_mb >= LIMIT_MB:
                sys.exit(f"dev: {wheel.name} would take {size_mb:.1f} MB; the limit is {LIMIT_MB}")
            shutil.move(wheel, args.output)
            print(f"{os.path.relpath(args.output / wheel.name)}: {size_mb:.1f} MB")


if __name__ == "__main__":
    main()
