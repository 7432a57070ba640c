"""Runs clang-tidy in parallel, on the sources that changed since they last passed.

Paths are relative to the checkout, which is the current folder.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path("build")
# Besides a source, its headers and its flags, these decide what clang-tidy says about it.
CONFIGURATION = (".clang-tidy", "environment.yml", "proto/**/*.proto")


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    names = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
    return [Path(name) for name in names if Path(name).is_file()]


def inputs_of(source: Path) -> list[Path]:
    """Returns `source` and those of our headers that it includes, directly or not."""
    inputs = [source]
    for file in inputs:
        inputs += [header for header in direct_includes(file) if header not in inputs]
    return inputs


def cuda_flags() -> list[str]:
    """Returns flags with which Clang parses a kernel file; nvcc's own mean nothing to it."""
    prefix = Path(os.environ["CONDA_PREFIX"])
    toolkit = prefix / "targets/x86_64-linux"
    # Clang's CUDA prelude includes this header of cuRAND, which we neither install nor use.
    placeholder = BUILD / "tidy/curand_mtgp32_kernel.h"
    placeholder.parent.mkdir(exist_ok=True)
    placeholder.touch()
    includes = [toolkit / "include", toolkit / "include/cccl", prefix / "include"]
    return [
        *("-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib", "-w"),
        *("-std=c++20", "-DNDEBUG", "-I.", f"-isystem{placeholder.parent}"),
        *("-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0"),  # CuTe asks for these.
        *(f"-isystem{folder}" for folder in includes),
    ]


def check_source(source: Path, build_command: str, cache: Path) -> bool:
    command = ["clang-tidy", "--quiet", str(source)]
    command += ["--", *cuda_flags()] if source.suffix == ".cu" else [f"-p={BUILD}"]

    digest = hashlib.sha256(f"{command}{build_command}".encode())
    for file in [*inputs_of(source), *(f for p in CONFIGURATION for f in sorted(Path().glob(p)))]:
        digest.update(file.read_bytes())
    stamp = cache / digest.hexdigest()
    if stamp.exists():
        return True

    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
        return False
    stamp.touch()
    return True


def check(files: list[Path], cache: Path) -> bool:
    """Returns whether `files` pass. A header is checked through one source that includes it."""
    if not files:
        return True
    print("== clang-tidy", flush=True)
    build_commands = {
        Path(os.path.relpath(Path(entry["file"]).resolve())): entry["command"]
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
    }
    sources = [file for file in files if file in build_commands]
    unreached = set(files).difference(*map(inputs_of, sources))
    for source in build_commands:
        if not source.is_relative_to(BUILD) and unreached.intersection(inputs_of(source)):
            sources.append(source)
            unreached.difference_update(inputs_of(source))

    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda s: check_source(s, build_commands[s], cache), sources))
    return all(passed)
