"""What a profiler sees of a server, through NVTX."""

import re
import shutil
from pathlib import Path

import pytest

from support.wire import execute, inline, subtract


@pytest.mark.cpu
def test_each_compile_and_each_call_is_a_range_that_ends(start_server, monkeypatch):
    top = Path(shutil.which("kernelwire-server")).parents[1]
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(top / "lib/libkernelwire_range_printer.so"))
    server = start_server()
    client, row = server.connect(), [[1, 2, 3, 4]]
    for _ in range(2):
        execute(client, inline("a", row), inline("b", row), graph=subtract())
    assert server.stop() == 0

    begun = dict(re.findall(r"^range (\d+) begins: (.*)$", server.log(), re.MULTILINE))
    ended = re.findall(r"^range (\d+) ends$", server.log(), re.MULTILINE)
    assert list(begun.values()) == ["kernelwire compile", "kernelwire call", "kernelwire call"]
    assert sorted(ended) == sorted(begun)
