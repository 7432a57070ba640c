"""The families of encoders, by the `model_type` in config.json."""

from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.encoders.families.bert import Bert
from kernelwire.models.encoders.families.causal import Causal
from kernelwire.models.encoders.families.distilbert import DistilBert
from kernelwire.models.encoders.families.modernbert import ModernBert
from kernelwire.models.encoders.families.mpnet import MpNet
from kernelwire.models.encoders.families.roberta import Roberta
from kernelwire.models.families import FAMILIES as LANGUAGE_MODELS

FAMILIES: dict[str, type[Backbone]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    **{name: Causal.of(LANGUAGE_MODELS[name]) for name in ("llama", "mistral", "qwen2", "qwen3")},
}
