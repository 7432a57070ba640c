"""A base-size embedder and reranker on token ids of mixed length, from the default client.

The peer is sentence-transformers' loop without its tokenizer: transformers in float16, on batches
that are sorted by length and padded. 32 is its default batch size.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import attention, functional

from harness.loopback import serve
from harness.timing import OURS, Report, wall_microseconds
from kernelwire.models import Classifier, Encoder
from reference.accuracy import assert_accurate

DEVICE = "cuda"
CONFIG: dict[str, int] = {}  # BERT's defaults are the base size.
SEQUENCES, MAX_TOKENS, CHECKED = 2048, 512, 64
MEDIAN_TOKENS = {"embedder": 80, "reranker": 128}
QUERY_TOKENS = 12
PEER_BATCHES = 32, 128
REPEATS = 3
# cuDNN's attention would spend the warm-up on a compile for each length.
PEER_BACKENDS = [attention.SDPBackend.FLASH_ATTENTION, attention.SDPBackend.EFFICIENT_ATTENTION]

Inputs = list[dict[str, NDArray[np.int32]]]


def _random_inputs(kind: str, vocabulary: int) -> Inputs:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(MEDIAN_TOKENS[kind]), 0.6, SEQUENCES).clip(8, MAX_TOKENS)
    inputs = [{"input_ids": rng.integers(vocabulary, size=int(n), dtype=np.int32)} for n in lengths]
    for each in inputs if kind == "reranker" else []:
        is_document = np.arange(len(each["input_ids"])) >= QUERY_TOKENS
        each["token_type_ids"] = is_document.astype(np.int32)
    return inputs


def _peer(model: Any, inputs: Inputs, batch_size: int) -> NDArray[np.float64]:
    lengths = np.array([len(each["input_ids"]) for each in inputs])
    order, results = np.argsort(-lengths), []
    for indices in np.split(order, range(batch_size, len(order), batch_size)):
        is_token = np.arange(lengths[indices[0]]) < lengths[indices, None]
        arrays = {"attention_mask": is_token.astype(np.int64)}
        for name in inputs[0]:
            arrays[name] = np.zeros(is_token.shape, np.int64)
            arrays[name][is_token] = np.concatenate([inputs[index][name] for index in indices])
        batch = {name: torch.from_numpy(array).to(DEVICE) for name, array in arrays.items()}
        output = model(**batch)
        if "logits" in output:
            results.append(output.logits)
        else:
            mask = batch["attention_mask"][..., None]
            mean = (output.last_hidden_state * mask).sum(1) / mask.sum(1)
            results.append(functional.normalize(mean))
    return np.asarray(torch.cat(results).cpu().double())[np.argsort(order)]


def _time(report: Report, case: str, name: str, tokens: int, call: Callable[[], object]) -> float:
    call()
    us = statistics.median(wall_microseconds(call) for _ in range(REPEATS))
    report.row(case, name, us, f"{tokens / us * 1e6:.0f} tokens/s")
    return us


def encoders(report: Report) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.BertConfig(**CONFIG, num_labels=1)
    kinds = {
        "embedder": transformers.BertModel,
        "reranker": transformers.BertForSequenceClassification,
    }
    with tempfile.TemporaryDirectory() as root, serve(f"--device={DEVICE}") as server:
        for kind, model_class in kinds.items():
            with torch.device(DEVICE):
                model = model_class(config).half().eval()
            model.save_pretrained(folder := f"{root}/{kind}")
            inputs = _random_inputs(kind, config.vocab_size)
            tokens = sum(len(each["input_ids"]) for each in inputs)
            case = f"{kind}, {SEQUENCES} sequences, {tokens} tokens"

            options: Any = {"dtype": "float16", "progress": False}
            if kind == "embedder":
                encoder = Encoder(server.client, folder, normalize=True, **options)
                ours = functools.partial(encoder.embed, [each["input_ids"] for each in inputs])
            else:
                classifier = Classifier(server.client, folder, **options)
                ours = functools.partial(classifier.logits, inputs)
            ours()  # The second call of each size is captured.
            our_us = _time(report, case, OURS, tokens, ours)

            with attention.sdpa_kernel(PEER_BACKENDS):
                for size in PEER_BATCHES:
                    name = f"transformers at batch {size}"
                    theirs = functools.partial(_peer, model, inputs, size)
                    their_us = _time(report, case, name, tokens, theirs)
                    report.compare(f"{kind} against {name}", their_us, our_us)
                baseline = _peer(model, inputs[:CHECKED], CHECKED)
            exact = _peer(model.double(), inputs[:CHECKED], CHECKED)
            assert_accurate(ours()[:CHECKED], exact, baseline, label=case)
