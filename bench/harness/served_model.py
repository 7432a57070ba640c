"""A language model with random weights on a server, and `kernelwire load --generate` against it."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kernelwire as kw
from harness import loopback
from harness.random_models import random_weights

TOP_P = {"temperature": 1, "top_p": 0.9}
_DECODED_TOKENS = 256
_PROMPT_TOKENS_PER_SECOND = 35_000  # About what a model of 8B reads.


@dataclass(frozen=True)
class ServedModel:
    name: str
    server: loopback.Server
    model: kw.Generator

    def load(self, **options: object) -> dict[str, Any]:
        """What `kernelwire load --generate` measures."""
        with tempfile.NamedTemporaryFile(suffix=".json") as report:
            options |= {"server": self.server.address, "report": report.name}
            if plan := self.model.bound_plan_id:
                options |= {"bound_plan_id": plan, "vocabulary": self.model.vocabulary}
            else:
                options["model"] = self.name
            words = [f"--{option}={value}" for option, value in options.items()]
            command = ["kernelwire", "load", "--generate", *words]
            subprocess.run(command, check=True, capture_output=True)
            step: dict[str, Any] = json.loads(Path(report.name).read_text())["steps"][0]
        assert not step["failures"], step["failures"]
        return step

    def decode_microseconds(self, batch: int, keys: int) -> float:
        """With about `keys` cached. Most steps hold no prompt, so the median is a decode step's."""
        step = self.load(
            **TOP_P,
            concurrency=batch,
            prompt_tokens=keys - _DECODED_TOKENS // 2,
            new_tokens=_DECODED_TOKENS,
            warmup=f"{0.1 + batch * keys / _PROMPT_TOKENS_PER_SECOND:.2f}s",
            duration="0.6s",
        )
        return float(step["between_tokens_ms"]["p50"]) * 1e3


@contextlib.contextmanager
def serving(name: str, graph: kw.StepGraph, speculation: bool = False) -> Iterator[ServedModel]:
    """Speculation is off by default, since random weights repeat themselves."""
    with loopback.serve(f"--speculation={speculation}".lower()) as server:
        weights = random_weights(server.client, graph)
        yield ServedModel(name, server, server.client.bind_language_model(graph, weights))
