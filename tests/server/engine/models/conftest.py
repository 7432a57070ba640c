"""Fixtures for the tests of saved models."""

import os
import shutil
import subprocess

import pytest
from google.protobuf import descriptor_pb2

from support.checkout import ROOT

PROTO_ROOT = ROOT / "proto"


@pytest.fixture
def serve(start_server, tmp_path):
    """Starts a server of the models that the test has saved in `tmp_path`."""
    return lambda *flags: start_server(f"--model_dir={tmp_path}", *flags)


@pytest.fixture(scope="session")
def missing():
    """Skips a test for want of something, except in CI, which must have everything."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def inference_file(missing, tmp_path_factory):
    """The descriptor of our inference.proto."""
    if not shutil.which("protoc"):
        missing("protoc is not installed")
    path = tmp_path_factory.mktemp("descriptors") / "set"
    subprocess.run(
        ["protoc", "-I", PROTO_ROOT, "-o", path, "inference/inference.proto"], check=True
    )
    return descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file[0]
