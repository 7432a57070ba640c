"""The wheels of `./dev wheel`, installed where there is no checkout, conda or compiler."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import kernelwire as kw
from deploy.deployment import run
from deploy.venvs import create_venv
from support import manual
from support.checkout import ROOT, needs_checkout

pytestmark = [needs_checkout, pytest.mark.timeout(900)]

GLIBC = re.compile(r"(ld-linux-x86-64|libc|libdl|libm|libpthread|librt)\.so\.\d")

REPORT = """
import os, subprocess
print(layer(x=np.full((1, 256), 2, np.float16))["y"].sum())
print(os.readlink(f"/proc/{client.server.pid}/exe"), flush=True)
info = ["kernelwire", "info", f"--server={client.server.address}"]
subprocess.run(info, env=os.environ | {"KERNELWIRE_TOKEN": client.server.token}, check=True)
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The client's and the server's."""
    if Path(shutil.which("kernelwire-server")).parents[1] != ROOT / "build":
        pytest.skip("the wheel holds the plain build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, ROOT / "scripts/wheels.py", f"--output={folder}")
    return sorted(folder.iterdir())


def run_in(venv, *command, **variables):
    environment = {"PATH": str(venv / "bin"), **variables}
    return run(venv / "bin" / command[0], *command[1:], cwd=venv, env=environment)


def libraries_loaded_by(program, **variables):
    listing = run(program, env={"LD_TRACE_LOADED_OBJECTS": "1", **variables})
    assert "not found" not in listing
    return {Path(path).resolve() for path in re.findall(r"=> (/.*) \(", listing)}


def check_the_files(client, server):
    assert client.name == f"kernelwire-{kw.__version__}-py3-none-any.whl"
    # The tag that docs/getting-started.md promises.
    assert server.name == f"kernelwire_server-{kw.__version__}-py3-none-manylinux_2_34_x86_64.whl"
    assert server.stat().st_size < 100e6
    assert {"kernelwire/py.typed", "kernelwire/proto.binpb"} < {*zipfile.ZipFile(client).namelist()}
    licences = zipfile.Path(server, f"kernelwire_server-{kw.__version__}.dist-info/licenses/")
    assert (licences / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    credited = {each.name for each in (licences / "licences").iterdir()}
    assert {"cutlass", "libgrpc", "libopenblas", "libstdcxx", "openssl"} < credited


# One test, since each worker that ran a part of it would build the wheels anew.
def test_the_wheels_run_the_first_example_with_nothing_else(wheels, tmp_path):
    check_the_files(*wheels)
    venv = tmp_path / "a venv"
    create_venv(venv, *wheels)
    [package] = venv.glob("lib/*/site-packages/kernelwire_server")

    assert "math" in run_in(
        venv, "python", "-c", manual.block("README.md", "import numpy"), CUDA_VISIBLE_DEVICES=""
    )
    example = manual.block("getting-started.md", "import numpy")
    output = run_in(venv, "python", "-c", example + REPORT)
    assert output.startswith("(3, 256)\n")
    assert f"\n512.0\n{package}/bin/kernelwire-server\n" in output
    assert kw.__version__ in output.rpartition("/bin/kernelwire-server")[2]
    assert kw.__version__ in run_in(venv, "kernelwire-server", "--version")
    for program in ("kernelwire", "kernelwire-server"):
        loaded = libraries_loaded_by(package / "bin" / program)
        from_the_host = {path.name for path in loaded if not path.is_relative_to(package)}
        assert "libc.so.6" in from_the_host
        assert all(map(GLIBC.fullmatch, from_the_host)), from_the_host


@pytest.mark.large
def test_the_server_finds_the_cublas_of_its_extra(wheels, tmp_path):
    """The loader looks for a preloaded library where it would for one that the server opens."""
    create_venv(tmp_path, f"{wheels[1]}[cuda]")
    [site] = tmp_path.glob("lib/*/site-packages")
    server = site / "kernelwire_server/bin/kernelwire-server"
    loaded = libraries_loaded_by(server, LD_PRELOAD="libcublasLt.so.13")
    [cublas] = [path for path in loaded if path.name.startswith("libcublasLt")]
    assert cublas.is_relative_to(site / "nvidia")
