"""sentence-transformers' modules, which make an embedding of the hidden states."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import kernelwire as kw
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config
from kernelwire.models.encoders import pooling
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.encoders.sentence_config import Module, SentenceConfig
from kernelwire.models.errors import require
from kernelwire.models.tensor_files import TensorFiles

# The classes of torch.nn that a Dense module may name, and their pointwise modes.
_ACTIVATIONS = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "swish",
    "Sigmoid": "sigmoid",
}
# How older versions chose the modes of pooling.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class EmbeddingHead:
    """Pooling, and then any Dense and Normalize modules, in float32.

    `mode` and `normalize` override the checkpoint's pooling and its final normalization.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        stored: SentenceConfig,
        mode: str | None,
        normalize: bool | None,
    ) -> None:
        modules = list(stored.modules)
        pooler = modules.pop(0) if modules and modules[0].kind == "Pooling" else None
        self._steps = [_step(checkpoint, module) for module in modules]

        config = Config("", {})
        if pooler is not None:
            config = checkpoint.settings(f"{pooler.folder}/config.json", required=True)
        elif "ForCausalLM" in str(checkpoint.config.array("architectures")):
            config["pooling_mode"] = "lasttoken"
        self._modes = [mode] if mode else _pooling_modes(config)
        for each in self._modes:
            require("pooling", each, pooling.POOLING_MODES)
        self._pools_prompt = config.flag("include_prompt", True)

        if normalize is not None and self._steps[-1:] == [_normalize]:
            self._steps.pop()
        if stored.usage.has("truncate_dim"):
            width = stored.usage.integer("truncate_dim")
            self._steps.append(lambda _, x: x[:, :width])
        if normalize:
            self._steps.append(_normalize)

    def __call__(self, graph: Backbone) -> kw.Tensor:
        hidden = graph.hidden_states()
        skips_prompt = not self._pools_prompt and self._modes != ["lasttoken"]
        first = graph.layout.prompt_lengths if skips_prompt else None
        parts = [pooling.pool(graph.layout, hidden, mode, first) for mode in self._modes]
        x = parts[0] if len(parts) == 1 else graph.concatenate(parts, 1)
        for step in self._steps:
            x = step(graph, x)
        return x


class _Dense:
    def __init__(self, checkpoint: Checkpoint, folder: str, config: Config) -> None:
        self._checkpoint, self._folder = checkpoint, folder
        self._outputs = config.integer("out_features")
        self._has_bias = config.flag("bias", True)
        self._has_residual = config.flag("use_residual")
        name = config.text("activation_function", "torch.nn.Tanh")
        name = name.rpartition(".")[2] if name.startswith("torch.nn.") else name
        require("activation_function", name, _ACTIVATIONS, config.place)
        self._activation = _ACTIVATIONS[name]

    @functools.cached_property
    def _tensors(self) -> TensorFiles:
        path = self._checkpoint.path(f"{self._folder}/model.safetensors")
        return TensorFiles(f"{self._checkpoint.name}/{self._folder}", [path])

    def __call__(self, graph: Backbone, x: kw.Tensor) -> kw.Tensor:
        def weight(name: str, *shape: int) -> kw.Tensor:
            self._tensors.claim(name, shape)
            values = self._tensors.read(name).astype(np.float32)
            return graph.table(f"{self._folder}.{name}", values)

        inputs = x.shape[-1]
        assert isinstance(inputs, int)
        y = x @ weight("linear.weight", self._outputs, inputs).T
        if self._has_bias:
            y = y + weight("linear.bias", self._outputs)
        y = graph.pointwise(self._activation, y)
        if self._has_residual:
            is_square = inputs == self._outputs
            y = y + (x if is_square else x @ weight("residual.weight", self._outputs, inputs).T)
        self._tensors.require_all_claimed(())
        return y


def _normalize(_: Backbone, x: kw.Tensor) -> kw.Tensor:
    return pooling.normalize(x)


def _step(checkpoint: Checkpoint, module: Module) -> Callable[[Backbone, kw.Tensor], kw.Tensor]:
    require("a module after pooling", module.kind, ["Dense", "Normalize"], "modules.json")
    is_dense = module.kind == "Dense"
    config = checkpoint.settings(f"{module.folder}/config.json", required=is_dense)
    for name in ("module_input_name", "module_output_name"):
        config.require_default(name, "sentence_embedding")
    return _Dense(checkpoint, module.folder, config) if is_dense else _normalize


def _pooling_modes(config: Config) -> list[str]:
    """Written as a name, as a list of names, or as a flag for each mode."""
    if config.get("pooling_mode"):
        is_list = isinstance(config["pooling_mode"], list)
        return config.array("pooling_mode") if is_list else [config.text("pooling_mode")]
    for name in config:
        if name.startswith("pooling_mode_") and name not in _POOLING_FLAGS:
            config.require_default(name, False)
    return [mode for flag, mode in _POOLING_FLAGS.items() if config.flag(flag)] or ["mean"]
