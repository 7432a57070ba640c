"""Runs every formatter's check, linter and type checker. Start it as `./dev lint [FILE...]`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import layers
import tidy

ROOT = Path(__file__).resolve().parent.parent


def files_under(path: Path) -> Iterator[Path]:
    """Yields the files at or below `path`, without build products and the tools' own folders."""
    if path.is_file():
        yield path
        return
    for child in sorted(path.iterdir()):
        hidden = child.name.startswith(".") and child.name not in (".ci", ".github")
        if not (hidden or child.is_symlink() or child.name in ("build", "__pycache__")):
            yield from files_under(child)


def is_shell_script(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(80).rstrip()
    return first_line.startswith(b"#!") and first_line.endswith(b"sh")


def run(command: str, arguments: list[Path] | list[str]) -> bool:
    """Returns whether `command` passes. With no arguments there is nothing for it to check."""
    if not arguments:
        return True
    print(f"== {command}", flush=True)
    return subprocess.run([*command.split(), *arguments], check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev lint")
    parser.add_argument("files", nargs="*", type=Path, default=[ROOT], help="files or folders")
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    paths = [path.resolve() for path in args.files]
    for path in paths:
        if not (path.exists() and path.is_relative_to(ROOT)):
            parser.error(f"{path} is not in this checkout")

    os.chdir(ROOT)
    files = [file.relative_to(ROOT) for path in paths for file in files_under(path)]
    cpp = [file for file in files if file.suffix in (".h", ".cc", ".cuh", ".cu")]
    python = [file for file in files if file.suffix in (".py", ".pyi")]
    typed = [file for file in python if not file.is_relative_to("tests")]
    protos = [f"--path={file}" for file in files if file.suffix == ".proto"]
    workflows = [file for file in files if file.is_relative_to(".github/workflows")]

    passed = {
        "clang-format": run("clang-format --dry-run --Werror", cpp),
        "layers": layers.check(cpp),
        "buf format": run("buf format --diff --exit-code", protos),
        "buf lint": run("buf lint", protos),
        "ruff format": run("ruff format --force-exclude --quiet --diff", python),
        "ruff check": run("ruff check --force-exclude --quiet", python),
        "shellcheck": run("shellcheck", [file for file in files if is_shell_script(file)]),
        "actionlint": run("actionlint", workflows),
        "mypy": run("mypy", typed),
        "clang-tidy": tidy.check(cpp, args.cache),
    }
    if failed := [name for name, ok in passed.items() if not ok]:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
