"""Builds docker/Dockerfile with buildah and starts it. Needs root, and no daemon or registry.

KERNELWIRE_TEST_ROOT names the root file system that stands in for both base images, as made by
`debootstrap --variant=minbase bookworm FOLDER`. The build reuses this checkout's environment and
compiler cache.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from deploy.deployment import run
from support.checkout import ROOT, needs_checkout
from support.servers import Server, has_gpu

BASE = os.environ.get("KERNELWIRE_TEST_ROOT")
LOOPBACK = ("--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0")

pytestmark = [
    needs_checkout,
    pytest.mark.skipif(not BASE, reason="needs KERNELWIRE_TEST_ROOT"),
    pytest.mark.timeout(3600),
]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The start of a command line for a store of its own, which holds the image `base`."""
    store = tmp_path_factory.mktemp("store")
    buildah = ["buildah", "--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run"]
    empty = run(*buildah, "from", "scratch").strip()
    run(*buildah, "add", empty, BASE, "/")
    run(*buildah, "commit", "--format=docker", "--rm", empty, "base")
    yield buildah
    run(*buildah, "rm", "--all")
    run(*buildah, "rmi", "--all", "--force")


@pytest.fixture(scope="module")
def image(buildah):
    """The image's configuration."""
    cache = Path(os.environ["CONDA_PREFIX"]).parent
    # ccache's keys include the locale and, for nvcc, the system's compilers, which are not run.
    compilers = {name: path for name in ("gcc", "g++") if (path := shutil.which(name))}
    run(
        *(*buildah, "build", "--isolation=chroot", "--format=docker", "--pull-never"),
        *("--build-arg=BUILD_IMAGE=localhost/base", "--build-arg=BASE_IMAGE=localhost/base"),
        *(f"--build-arg=CHECKOUT={ROOT}", f"--build-arg=KERNELWIRE_CACHE={cache}"),
        f"--build-arg=LANG={os.environ.get('LANG', '')}",
        *(
            f"--volume={Path(path).resolve()}:/usr/bin/{name}:ro"
            for name, path in compilers.items()
        ),
        *(f"--volume={cache}:{cache}", "--tag=kernelwire", "--file=docker/Dockerfile", ROOT),
    )
    print(run(*buildah, "images"))
    return json.loads(run(*buildah, "inspect", "--type=image", "kernelwire"))["Docker"]["config"]


@pytest.fixture(scope="module")
def container(buildah, image):
    return run(*buildah, "from", "--pull-never", "kernelwire").strip()


def inside(buildah, container, *options):
    """The start of a command line that runs in a container. It shares the host's network."""
    return [*buildah, "run", "--isolation=chroot", *options, container, "--"]


@contextlib.contextmanager
def serving(start, program, tmp_path):
    """Gives a server on the CPU device that has computed something, and checks its exit."""
    # The program that Server puts before the flags becomes the shell's $0.
    wrapper = [*start, "sh", "-c", f'exec {shlex.join(program)} "$@"']
    server = Server("cpu", LOOPBACK, wrapper, tmp_path / "log", name="sh")
    try:
        client = server.connect()
        assert client.matmul(np.float32([[1, 2]]), client.upload(np.float32([[3], [4]]))) == 11
        yield server
    finally:
        status = server.stop()
    assert status == 0, server.log()


def test_the_image_serves_and_is_healthy(buildah, image, container, tmp_path):
    start = inside(buildah, container)
    assert run(*start, "id", "-u") == "65532\n"
    assert "Apache License" in run(*start, "cat", "/opt/kernelwire/LICENSE")
    assert "NVIDIA" in run(*start, "cat", "/opt/kernelwire/licences/libcublas/LICENSE")
    with serving(start, image["Entrypoint"], tmp_path) as server:
        port = server.metrics_address().partition(":")[2]
        run(*start, *image["Healthcheck"]["Test"][1:], port)


def test_the_server_in_the_image_finds_cublaslt(buildah, container):
    """The loader looks for a preloaded library where it would for one that the server opens."""
    listing = ["env", "LD_TRACE_LOADED_OBJECTS=1", "LD_PRELOAD=libcublasLt.so.13"]
    loaded = run(*inside(buildah, container), *listing, "kernelwire-server")
    assert "libcublasLt.so.13 => /opt/kernelwire/" in loaded
    assert "not found" not in loaded


@pytest.mark.skipif(has_gpu(), reason="needs a host without a GPU")
def test_the_image_exits_without_a_gpu(buildah, image, container):
    command = [
        *inside(buildah, container),
        *image["Entrypoint"],
        *LOOPBACK,
        "--allow_insecure_remote",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "driver" in done.stderr
    assert "listening" not in done.stdout


def test_the_bundle_runs_from_any_folder_of_a_clean_system(buildah, container, tmp_path):
    bundle, folder = Path(run(*buildah, "mount", container).strip(), "opt/kernelwire"), "/a b/c"
    clean = run(*buildah, "from", "--pull-never", "base").strip()
    start = [*inside(buildah, clean, f"--volume={bundle}:{folder}:ro"), f"{folder}/run"]
    with serving(start, ["kernelwire-server"], tmp_path) as server:
        assert "cpu" in run(*start, "kernelwire", "info", f"--server={server.address}").lower()
