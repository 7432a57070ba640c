"""What the bundle and the wheels both ship: the programs, their libraries and the licences."""

import re
import subprocess
import sys
from pathlib import Path

from licences import ENVIRONMENT, LICENCES, packages

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"

# By their names in the package.
Files = dict[str, Path]

PROGRAMS = {name: BUILD / name for name in ("bin/kernelwire", "bin/kernelwire-server")}
# The packages whose code is inside our programs, and cuBLASLt, which the image or an extra adds.
BUILT_IN = {
    *("cuda-cccl_linux-64", "cuda-cudart-static_linux-64", "cuda-nvtx-dev"),
    *("cli11", "cpp-httplib", "cutlass", "nlohmann_json", "libcublas"),
}
# What Python, pip and the linters leave among the sources.
BY_PRODUCT = re.compile(r"\..*|__pycache__|build|.*\.egg-info")


def source_files(sources: dict[str, str]) -> Files:
    """`sources` maps names in the package to files or folders of the checkout."""
    files = {}
    for name, source in sources.items():
        top = ROOT / source
        for path in [top, *sorted(top.rglob("*"))]:
            inner = path.relative_to(top)
            if path.is_file() and not any(map(BY_PRODUCT.fullmatch, inner.parts)):
                files[str(name / inner)] = path
    return files


def libraries_of(binaries: Files) -> Files:
    """Returns what `binaries` load from the environment. Glibc and CUDA are the host's."""
    listing = subprocess.check_output(["ldd", *binaries.values()], text=True)
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.*) \(", listing)}
    return {
        f"lib/{name}": path
        for name, path in sorted(found.items())
        if path.is_relative_to(ENVIRONMENT) and not name.startswith(("libcu", "libnv"))
    }


def licence_files(libraries: Files) -> Files:
    """Returns the texts that must travel with `libraries` and with our programs."""
    shipped = {str(path.relative_to(ENVIRONMENT)) for path in libraries.values()}
    names = BUILT_IN | {each["name"] for each in packages() if shipped & set(each["files"])}
    files: Files = {}
    for name in sorted(names):
        paths = [path for path in sorted((LICENCES / name).rglob("*")) if path.is_file()]
        if all(path.name == "ABOUT" for path in paths):
            sys.exit(f"dev: {LICENCES / name} holds no licence text")
        files |= {str(path.relative_to(ENVIRONMENT)): path for path in paths}
    return files


def make_relocatable(binary: Path, copy: Path, *more_folders: str) -> Path:
    """Writes a stripped `copy`, which looks for libraries in ../lib and then in `more_folders`."""
    subprocess.run(["strip", "--strip-unneeded", "-o", copy, binary], check=True)
    if binary.is_relative_to(BUILD):  # Conda's libraries already look beside themselves.
        rpath = ":".join(f"$ORIGIN/{folder}" for folder in ("../lib", *more_folders))
        subprocess.run(["patchelf", "--force-rpath", "--set-rpath", rpath, copy], check=True)
    return copy
