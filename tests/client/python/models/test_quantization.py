"""What rounding weights as they load costs a real model. -s shows the manual's figures."""

from pydoc_data.topics import topics

import pytest

from kernelwire.models.quantization import FORMATS
from reference.matmul import scaled

# Of the next token's distribution from the unquantized model's, in nats.
MAX_DIVERGENCE = {"fp8": 0.02, "int4": 0.4, "mxfp4": 0.5}


@pytest.mark.large
def test_quantizing_smollm2_keeps_its_predictions_close(download):
    import torch
    import transformers

    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False)
    texts = [
        " ".join(topics[name].split()) for name in ("objects", "exceptions", "naming", "types")
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(texts, truncation=True, max_length=256).input_ids)
    exact = model(tokens).logits.log_softmax(-1)
    layers = [(w, w.numpy().copy()) for name, w in model.named_parameters() if "_proj" in name]
    for name, target in FORMATS.items():
        for weight, original in layers:
            scales = target.scales(original)
            weight.copy_(torch.from_numpy(scaled(target.values(original, scales), scales)))
        divergence = (exact.exp() * (exact - model(tokens).logits.log_softmax(-1))).sum(-1).mean()
        print(f"{name}: {divergence:.3f}")
        assert divergence < MAX_DIVERGENCE[name]
