"""The clients, installed and used outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import tomllib

from deploy.deployment import replaced, run
from deploy.venvs import create_venv, plain_environment
from support import manual
from support.checkout import ROOT, needs_checkout
from support.checkpoints import save_words

pytestmark = needs_checkout

PIP = (sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")

PYTHON_PROGRAM = """
import sys
import numpy as np
import kernelwire as kw

with kw.Client(sys.argv[1]) as client:
    print(kw.__file__, client.matmul(np.float32([[1, 2]]), client.upload(np.float32([[3], [4]]))))
"""

MODELS_PROGRAM = """
import sys
import kernelwire as kw
import kernelwire.onnx_backend
from kernelwire.models import Encoder, LanguageModel

with kw.Client(sys.argv[1]) as client:
    print(LanguageModel(client, "tiny/llama").generate(["cat dog"], 6, stop_tokens=[]))
    encoder = Encoder(client, "tiny/bert")
    print(encoder.tokenizer.encode("Cat dog bird").ids, encoder.embed(["Cat dog bird"]).shape)
"""

CPP_MAIN = """
#include <cstdio>

int main() {
  constexpr auto kType = kernelwire::DataType::kFloat32;
  const auto y = Project(kw::HostTensor::FromNumbers(kType, {1, 2}, {1, 2}),
                         kw::HostTensor::FromNumbers(kType, {2, 1}, {3, 4}));
  if (!y.ok()) return std::fputs(y.status().ToString().c_str(), stderr), 1;
  std::printf("%g", y->ToNumbers().at(0));
}
"""


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


def copy_client(repository):
    """pip builds in place, so it gets a copy."""
    by_products = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "client/python", repository / "client/python", True, by_products)
    shutil.copy(ROOT / "LICENSE", repository)


def requirements(package, extras=None):
    """What a package and its extras, by default all of them, need from others."""
    project = tomllib.loads((ROOT / package / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    groups = [project.get("dependencies", []), *(optional[extra] for extra in extras or optional)]
    return [each for group in groups for each in group if not each.startswith("kernelwire[")]


def cached_model(hub_cache, name):
    """The folder in which the hub's client looks for a model that it has downloaded."""
    repository, commit = hub_cache / f"models--{name.replace('/', '--')}", "1" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


@pytest.mark.parametrize("package", ["client/python", "server/wheel"])
def test_every_dependency_has_both_bounds(package):
    bounded = r"[\w-]+(>=.+,<.+|==.+)"
    assert [each for each in requirements(package) if not re.fullmatch(bounded, each)] == []


@pytest.mark.cpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("versions", ["newest", pytest.param("oldest", marks=pytest.mark.large)])
def test_the_extras_work_with_the_dependencies_that_pip_resolves(server, tmp_path, versions):
    from reference import models as reference

    copy_client(tmp_path)
    wanted = [f"{tmp_path}/client/python[models,onnx]"]
    if versions == "oldest":
        needed = requirements("client/python", ["models", "onnx"])
        wanted += [each.replace(">=", "==") for each in needed]
    python, plain = create_venv(tmp_path / "venv", *wanted), plain_environment()

    llama, bert = (cached_model(tmp_path / "hub", f"tiny/{kind}") for kind in ("llama", "bert"))
    reference.save_random(llama, "llama", shard_size="100KB")
    save_words(llama)
    reference.save_random(bert, "bert")
    save_words(bert, model_max_length=3)
    (bert / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    offline = plain | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    output = run(python, "-c", MODELS_PROGRAM, server.address, cwd=tmp_path, env=offline)
    assert output == f"{reference.greedy(llama, [[1, 3, 5]], 6)}\n[1, 3, 5] (1, 64)\n"


@pytest.mark.cpu
def test_the_python_client_installs_from_a_git_url(server, tmp_path):
    repository, site, plain = tmp_path / "repository", tmp_path / "site", plain_environment()
    copy_client(repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *step)
    requirement = f"kernelwire @ git+{repository.as_uri()}#subdirectory=client/python"
    run(*PIP, "install", *OFFLINE, "--no-compile", f"--target={site}", requirement, env=plain)
    shutil.rmtree(repository)

    assert files_in(site / "kernelwire") == files_in(ROOT / "client/python/kernelwire")
    assert (site / "kernelwire/py.typed").exists()
    [licence] = site.glob("kernelwire-*.dist-info/licenses/LICENSE")
    assert licence.read_text() == (ROOT / "LICENSE").read_text()
    output = run(sys.executable, "-c", PYTHON_PROGRAM, server.address, cwd=site, env=plain)
    assert output == f"{site}/kernelwire/__init__.py [[11.]]\n"


@pytest.mark.cpu
def test_the_manuals_cpp_example_builds_against_the_installed_package(server, tmp_path):
    build = Path(shutil.which("kernelwire-server")).parents[1]
    if build != ROOT / "build":
        pytest.skip("a sanitized library does not link with a plain program")
    run("cmake", "--install", build, "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    assert [path.name for path in (prefix / "include").iterdir()] == ["kernelwire"]
    for path in prefix.rglob("*.cmake"):
        assert str(ROOT) + "/" not in path.read_text()

    (tmp_path / "CMakeLists.txt").write_text(manual.block("cpp.md", "cmake_minimum"))
    example = replaced("".join(manual.blocks("cpp.md", "cpp")), {manual.ADDRESS: server.address})
    (tmp_path / "main.cc").write_text(example + CPP_MAIN)
    prefixes = f"-DCMAKE_PREFIX_PATH={prefix};{os.environ['CONDA_PREFIX']}"
    options = ["-GNinja", prefixes]
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", *options)
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/app") == "11"


def test_the_client_only_build_asks_for_no_cuda(tmp_path):
    options = [
        "-GNinja",
        "-DKERNELWIRE_CLIENT_ONLY=ON",
        "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
    ]
    run("cmake", "-S", ROOT, "-B", tmp_path, *options, env=os.environ | {"CUDACXX": "/no/nvcc"})
    commands = run("ninja", "-C", tmp_path, "-t", "commands")
    assert "client/cpp/client.cc" in commands
    assert not re.search(r"nvcc|cudart|\.cu\b", commands)


def test_every_proto_file_names_its_go_and_java_packages():
    files = sorted((ROOT / "proto").rglob("*.proto"))
    assert files
    for file in files:
        options = dict(re.findall(r'^option (\w+) = "?(.*?)"?;$', file.read_text(), re.MULTILINE))
        folder = str(file.parent.relative_to(ROOT / "proto")).removeprefix("kernelwire/")
        assert options["go_package"].startswith(f"kernelwire/{folder};"), file
        assert options["java_package"] == f"io.kernelwire.{folder}", file
        assert options["java_multiple_files"] == "true", file
