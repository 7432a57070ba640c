"""Checks MiniLM and a randomly initialised Llama against transformers, by the accuracy rule.

    python examples/check_models.py --server=HOST:PORT

For a machine with no network, write MiniLM with --export FOLDER elsewhere, and run with
--data FOLDER. The export is in float16, with the vocabulary cut to the tokens used.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import kernelwire as kw
from kernelwire.models import Checkpoint, Encoder, LanguageModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from reference import models as reference
from reference.accuracy import measure

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Hello.",
    "The weights stay on the server, and only token ids cross the wire.",
    "A paged cache lets sequences of different lengths share one pool of memory without copying.",
    "Rain fell on the harbour all night, and by morning the boats sat low in the water. " * 9,
]


def export_minilm(folder: Path) -> None:
    checkpoint = Checkpoint(MINILM)
    sequences = [checkpoint.tokenizer().encode(sentence).ids for sentence in SENTENCES]
    used = sorted({token for sequence in sequences for token in sequence})
    weights = {name: checkpoint.read(name).astype(np.float16) for name in checkpoint.names()}
    del weights["embeddings.position_ids"]
    vocabulary = "embeddings.word_embeddings.weight"
    weights[vocabulary] = weights[vocabulary][used]

    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps({**checkpoint.config, "vocab_size": len(used)}))
    renumbered = [[used.index(token) for token in sequence] for sequence in sequences]
    (folder / "sequences.json").write_text(json.dumps(renumbered))


def report(name: str, actual: Any, expected: Any, baseline: Any) -> bool:
    accuracy = measure(actual, expected, baseline)
    print(f"{name}, {actual.dtype}: {accuracy}: {'PASS' if accuracy.ok else 'FAIL'}", flush=True)
    return accuracy.ok


def check_minilm(client: kw.Client, folder: Path, dtype: str) -> bool:
    sequences = json.loads((folder / "sequences.json").read_text())
    encoder = Encoder(client, folder, dtype=dtype, progress=False)
    hidden = np.concatenate(encoder.hidden_states(sequences))
    return report(
        "MiniLM hidden states", hidden, *reference.hidden_states(folder, sequences, dtype)
    )


def check_llama(client: kw.Client, folder: Path, dtype: str) -> bool:
    """Reads a ragged batch of prompts, then decodes over the paged cache."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(2048, size=length).tolist() for length in (300, 1, 77, 129)]
    model = LanguageModel(client, folder, dtype=dtype, cache_tokens=4096, progress=False)
    expected = reference.next_logits(folder, prompts, dtype)
    passed = report("Llama logits after the prompts", model.logits(prompts), *expected)

    generated = model.generate(prompts, 15, stop_tokens=[])
    read = [prompt + new for prompt, new in zip(prompts, generated, strict=True)]
    expected = reference.next_logits(folder, read, dtype)
    decoded = model.logits(prompts, greedy_tokens=15)
    passed &= report("Llama logits after 15 decode steps", decoded, *expected)
    prefill = model.explain(chunks=len(prompts), chunk_tokens=sum(map(len, prompts)), pages=5)
    decode = model.explain(decodes=len(prompts), pages=5)
    for phase, explanation in [("prefill", prefill), ("decode", decode)]:
        print(f"  {phase} kernels: {', '.join(dict.fromkeys(explanation.kernels))}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="write MiniLM and exit")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="read what --export wrote")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16"])
    arguments = parser.parse_args()
    if arguments.export:
        export_minilm(arguments.export)
        return 0

    with tempfile.TemporaryDirectory() as scratch, kw.Client(arguments.server) as client:
        minilm, llama = arguments.data or Path(scratch, "minilm"), Path(scratch, "llama")
        if not arguments.data:
            export_minilm(minilm)
        sizes: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 2048}
        reference.save_random(llama, "llama", **sizes, max_position_embeddings=512)
        print(f"On {client.server_info().device.name}:")
        results = [check_minilm(client, minilm, dtype) for dtype in arguments.dtypes]
        results += [check_llama(client, llama, dtype) for dtype in arguments.dtypes]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
