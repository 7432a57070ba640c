"""A checkpoint as a language model: bound on a server, or saved for servers to load."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import kernelwire as kw
from kernelwire._error import invalid
from kernelwire._generation.runner import GenerationRunner, bind_language_model
from kernelwire._generation.step_graph import StepOptions
from kernelwire._generation.text_files import with_text_files
from kernelwire._rpc.blocking import block
from kernelwire._saving.saved_model import Folder
from kernelwire._tensors.dtypes import DTypeLike
from kernelwire.models.checkpoint import Checkpoint, Source
from kernelwire.models.conventions import CheckpointConventions
from kernelwire.models.families import family_of
from kernelwire.models.quantization import Quantization
from kernelwire.models.weights import Weights


class LanguageModel(kw.Generator):
    """A Hugging Face checkpoint whose weights and KV cache stay on the server, under the lease.

    Args:
        client: The server's. Without one, the model can only be saved.
        source: A hub name or a folder.
        dtype: It defaults to float32 on a CPU. Otherwise it defaults to bfloat16 for a checkpoint
            in that type, for Gemma and for MXFP4, and to float16 for any other.
        quantize: Rounds the layers' matrices to "int4" (in groups of 128), "fp8" or "mxfp4" as they
            load. Embeddings, the output head and all else stay in `dtype`.
        fp8_activations: Also rounds the inputs of FP8 matrices to FP8, in every step, for the FP8
            tensor cores. It suits prompts and large batches. Experts keep inputs in `dtype`.
        cache_dtype: Of the KV cache. It defaults to `dtype`; "fp8_e4m3" takes half of 16 bits.
        cache_tokens: The size of the KV cache. By default the server goes by its free memory.
        page_size: The tokens in a page of the cache.
        max_batch: The most sequences in a step. It defaults to 512, or a smaller `max_tokens`.
        max_tokens: The most tokens in a step. Longer prompts take several.
        long_rope: For a checkpoint with long RoPE, takes its factors for long sequences at every
            length. Without it, sequences end at the original context.
        generation_config: Settings that replace those of generation_config.json. None unsets one.
        progress: Shows bars while weights download, upload and are saved.

    Attributes:
        graph: The step graph.
    """

    def __init__(
        self,
        client: kw.Client | None,
        source: Source,
        *,
        dtype: DTypeLike = None,
        quantize: Quantization | None = None,
        fp8_activations: bool = False,
        cache_dtype: DTypeLike = None,
        cache_tokens: int | None = None,
        page_size: int = 64,
        max_batch: int | None = None,
        max_tokens: int = 2048,
        long_rope: bool | None = None,
        generation_config: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> None:
        step = StepOptions(
            max_batch=max_batch,
            max_tokens=max_tokens,
            page_size=page_size,
            cache_tokens=cache_tokens,
            cache_dtype=cache_dtype,
        )
        self.checkpoint = Checkpoint(source, progress)
        family = family_of(self.checkpoint.config, long_rope)
        self._conventions = CheckpointConventions(self.checkpoint, generation_config or {})
        self._weights = Weights.of(client, self.checkpoint, dtype, quantize, fp8_activations)
        self._weights.drop_with(self)
        self.dtype = self._weights.dtype
        self.graph = graph = family(self._weights, step)
        if fp8_activations and not any(node.HasField("quantize") for node in graph.proto.nodes):
            raise invalid(
                'fp8_activations needs quantize="fp8", or a checkpoint whose FP8 weights have a'
                " scale for each tensor, output or block of 128"
            )
        end_tokens = self._conventions.generation.end_tokens
        graph.generation.stop_tokens.extend(t for t in end_tokens if t < graph.vocabulary)
        if client is not None:
            self._plan = graph.compile()
            with self._weights.released_on_failure():
                weights = graph.upload()
                binding = bind_language_model(client._session, graph, weights, self._conventions)
                super().__init__(block(binding))

    @property
    def _runner(self) -> GenerationRunner:
        self._weights.require_client()
        return super()._runner

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`."""
        return self._conventions.tokenizer

    def explain(self, **dim_sizes: int) -> kw.Explanation:
        """What runs in a step of so many `decodes`, and `chunk_tokens` of a prompt.

        The one that is left out is 0. Without either, the step is one decode.
        """
        self._weights.require_client()
        has_prompt = int(bool(dim_sizes.get("chunk_tokens")))
        defaults = {"decodes": 1 - has_prompt, "chunks": has_prompt, "chunk_tokens": 0}
        return self._plan.explain(**defaults | dim_sizes)

    def save(self, folder: Folder) -> None:
        """Writes a saved model with its tokenizer, from the checkpoint and one weight at a time."""
        files = with_text_files(self.checkpoint.name, self._conventions.files())
        self.graph.save(folder, files=files, generation=self.graph.generation)

    def release(self) -> None:
        """Frees the weights and the cache."""
        if self._weights.client is not None:
            super().release()
        self._weights.release()
