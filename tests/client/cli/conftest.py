import json
import subprocess

import pytest


class Command:
    """Runs `kernelwire` in a folder of the test's own."""

    def __call__(self, *arguments, status=0):
        result = subprocess.run(
            ["kernelwire", *map(str, arguments)], capture_output=True, text=True, check=False
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def fails(self, *arguments):
        """Expects exit status 1, and returns stderr."""
        return self(*arguments, status=1).stderr


@pytest.fixture
def kernelwire(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command()


@pytest.fixture
def examples(pytestconfig):
    return pytestconfig.rootpath / "examples/graphs"


@pytest.fixture
def copy_graph(tmp_path):
    """Writes a graph that copies x to y, and returns its path. `x` and `y` add to their fields."""

    def write(data_type, dims, x=(), y=()):
        graph = {
            "io_data_type": f"DATA_TYPE_{data_type.upper()}",
            "compute_data_type": "DATA_TYPE_FLOAT32",
            "tensors": [
                {"uid": 1, "name": "x", "dims": dims, **dict(x)},
                {"uid": 2, "name": "y", "dims": dims, **dict(y)},
            ],
            "nodes": [{"reshape": {"input": 1, "output": 2, "dims": [0] * len(dims)}}],
        }
        path = tmp_path / "copy.json"
        path.write_text(json.dumps(graph))
        return path

    return write
