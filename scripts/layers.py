"""Checks that C++ includes point one way, from a layer to those below it.

Paths are relative to the checkout, which is the current folder.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

# What each layer builds on. It may include those, whatever they may include, and base.
LAYERS = {
    "server/app": ["server/rpc"],
    "server/rpc": ["server/telemetry", "gRPC"],
    "server/telemetry": ["server/engine"],
    "server/engine": ["server/plan", "formats"],
    "server/plan": ["server/device", "graph"],
    "server/device": ["kernels"],
    "client/cli": ["client/cpp"],
    "client/cpp": ["formats", "gRPC"],
    "formats": ["graph"],
    "graph": ["Protobuf"],
    "kernels": [],
    "base": [],
}
# The two libraries that count as layers, by the names of their headers and of generated code.
LIBRARIES = {"gRPC": r"grpc(pp)?/.*|.*\.grpc\.pb\.h", "Protobuf": r"google/protobuf/.*|.*\.pb\.h"}
# What else some files may include, by the start of their paths.
EXCEPTIONS = {
    # `explain --target` plans without a server.
    "client/cli/explain": {"server/plan", "server/device"},
    # The log records each call, and takes over gRPC's own messages.
    "server/telemetry/call_recorder.": {"gRPC"},
    "server/telemetry/log.": {"gRPC"},
}
# These may include any layer, and no layer may include them.
OUTSIDE = ("tests", "bench", "examples", "cmake")


def layer_of(path: str) -> str | None:
    for library, pattern in LIBRARIES.items():
        if re.fullmatch(pattern, path):
            return library
    return next((layer for layer in (*LAYERS, *OUTSIDE) if path.startswith(f"{layer}/")), None)


@functools.cache
def visible_from(layer: str) -> set[str]:
    return {layer, "base"}.union(*map(visible_from, LAYERS.get(layer, [])))


def faults_of(file: Path) -> Iterator[str]:
    layer = layer_of(str(file))
    if layer is None:
        yield f"{file}: is in no layer; move it, or add its folder to scripts/layers.py"
    if layer not in LAYERS:
        return
    exceptions = [more for start, more in EXCEPTIONS.items() if str(file).startswith(start)]
    allowed = visible_from(layer).union(*exceptions)
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if include := re.match(r'#include [<"](.+?)[">]', line):
            included = layer_of(include[1])
            if included and included not in allowed:
                yield f"{file}:{number}: {layer} may not include {included}: {include[1]}"
            elif ".." in Path(include[1]).parts:
                yield f"{file}:{number}: name {include[1]} from the top of the checkout"


def check(files: list[Path]) -> bool:
    """Returns whether `files` pass."""
    if not files:
        return True
    print("== layers", flush=True)
    faults = [fault for file in files for fault in faults_of(file)]
    for fault in faults:
        print(fault, flush=True)
    return not faults
