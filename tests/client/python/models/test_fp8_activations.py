"""Language models whose FP8 matrices get FP8 inputs."""

import numpy as np
import pytest

import kernelwire as kw
from reference.matmul import scaled
from reference.quantization import dynamic_scales, quantize
from support.checkpoints import PROMPTS, load
from support.one_call import E4M3


def through_fp8(tensor):
    x = tensor.numpy()
    scales = dynamic_scales(x, E4M3)
    return tensor.new_tensor(scaled(quantize(x, scales, None, E4M3, -1, x.shape[-1]), scales))


def test_logits_are_those_of_transformers_with_rounded_inputs(client, device, reference, tmp_path):
    import torch
    import transformers

    reference.save_random(tmp_path, "llama")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    for name, layer in oracle.named_modules():
        if name.endswith("_proj"):
            layer.weight.copy_(through_fp8(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: through_fp8(inputs[0]))
    expected = np.stack([oracle(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])

    errors = {}
    for rounds in (True, False):
        model = load(client, tmp_path, quantize="fp8", fp8_activations=rounds)
        errors[rounds] = np.linalg.norm(model.logits(PROMPTS) - expected)
        model.release()
    # FP8 tensor cores drop the last bits of a sum, after which some inputs round the other way. Two
    # wholly independent roundings would be sqrt(2) times as far apart as one is from none.
    assert errors[True] < errors[False] * (0.1 if device == "cpu" else 2)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_other_weights_are_refused(reference, tmp_path, quantize):
    reference.save_random(tmp_path, "llama")
    with pytest.raises(kw.Error, match='needs quantize="fp8"'):
        load(None, tmp_path, quantize=quantize, fp8_activations=True)
