"""The connection to a server."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelwire import proto
from kernelwire._client import single_op
from kernelwire._client.base import BaseClient, GraphLike, MatmulOptions
from kernelwire._client.generator import Generator
from kernelwire._client.plan import Model, Plan
from kernelwire._client.stream import Stream
from kernelwire._execution import runner
from kernelwire._execution.call import Values
from kernelwire._execution.explanation import Explanation
from kernelwire._generation.conventions import Conventions
from kernelwire._generation.runner import bind_language_model, find_language_model
from kernelwire._generation.step_graph import StepGraph
from kernelwire._rpc.blocking import BlockingTransport, Stub, block, block_to_free
from kernelwire._tensors import resident
from kernelwire._tensors.dtypes import Array, DTypeLike
from kernelwire._tensors.resident import ResidentTensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from kernelwire.builder.attention import AttentionOptions
    from kernelwire.models.encoders.classifier import ServedClassifier
    from kernelwire.models.encoders.encoder import ServedEncoder


class Client(BaseClient):
    """Talks to one server. Thread-safe.

    Wherever a call takes an array, that may be a NumPy array with any strides, a CPU PyTorch
    tensor or a resident tensor. Failures raise `Error`.
    """

    _transport_type = BlockingTransport

    def close(self) -> None:
        """Frees the client's resident tensors and bound plans."""
        block_to_free(self._session.close())

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def rpc(self) -> Stub:
        """The service's RPCs, on messages of `kernelwire.proto` and without retries."""
        return Stub(self._session.transport)

    @property
    def lease_id(self) -> str:
        """The client's lease, which this opens if nothing has needed it yet."""
        return block(self._session.lease.id())

    def server_info(self) -> proto.GetServerInfoResponse:
        return block(self._session.server_info())

    def upload(self, array: Any) -> ResidentTensor:
        """Copies an array to the server, where it is contiguous and row-major."""
        return block(resident.upload(ResidentTensor, self._session, array))

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> ResidentTensor:
        """Makes a resident tensor of zeros."""
        return block(resident.allocate(ResidentTensor, self._session, shape, dtype))

    def compile(self, graph: GraphLike) -> Plan:
        """Takes a builder, a graph file's path, its JSON as a dict, or a `proto.Graph`."""
        return Plan(block(self._compile(graph)))

    def model(self, name: str) -> Model:
        """A saved model that the server has loaded."""
        return Model(block(runner.find_model(self._session, name)))

    def language_model(self, name: str, *, use_files: bool = True) -> Generator:
        """A saved language model that the server has loaded.

        Its tokenizer and generation_config.json need `kernelwire[models]`. Without `use_files`,
        they are neither fetched nor applied.
        """
        return Generator(block(find_language_model(self._session, name, use_files)))

    def encoder(self, name: str) -> ServedEncoder:
        """A saved `Encoder` that the server has loaded. Needs `kernelwire[models]`."""
        from kernelwire.models.encoders.encoder import ServedEncoder

        return block(ServedEncoder._find(self._session, name))

    def classifier(self, name: str) -> ServedClassifier:
        """A saved `Classifier` that the server has loaded. Needs `kernelwire[models]`."""
        from kernelwire.models.encoders.classifier import ServedClassifier

        return block(ServedClassifier._find(self._session, name))

    def bind_language_model(self, graph: StepGraph, weights: Values) -> Generator:
        """Makes a language model under the client's lease. Weights that are arrays are uploaded."""
        return Generator(block(bind_language_model(self._session, graph, weights, Conventions())))

    def load_model(self, name: str) -> None:
        """Has the server load, or load anew, a folder of its --model_dir. See --model_admins."""
        block(self._load_model(name))

    def unload_model(self, name: str) -> None:
        """Calls in progress on the model finish."""
        block(self._unload_model(name))

    def stream(self) -> Stream:
        block(self._session.lease.id())
        return Stream(self._session)

    def matmul(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        activation: str | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Array:
        """activation(x @ w + bias), with "relu", "gelu", "gelu_tanh" or "swish"."""
        y: Array = block(self._run(single_op.matmul(x, w, bias, activation, options)))
        return y

    def explain_matmul(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        activation: str | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Explanation:
        return block(self._explain(single_op.matmul(x, w, bias, activation, options)))

    def attention(self, q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
        """softmax(q k^T) v, for operands of [batch, length, heads, head_dim].

        Returns the output, or a tuple of it, the log-sum-exp and the probabilities, as asked for.
        """
        return block(self._run(single_op.attention(q, k, v, options)))

    def explain_attention(
        self, q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]
    ) -> Explanation:
        return block(self._explain(single_op.attention(q, k, v, options)))
