"""RoPE and cache appends in the swap-AB kernel, with fusion and without."""

import numpy as np
import pytest

from kernels.matmul.test_heads import Qkv
from support.linear_layers import SWAP_AB
from support.one_call import BFLOAT16


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.sanitize),
        {"batch": 40, "heads": 32, "kv_heads": 8, "head_dim": 128, "pairs": 64},
        {"batch": 25, "tokens": 5, "heads": 7, "kv_heads": 1, "head_dim": 64, "pairs": 32},
        {"paged": False, "dtype": np.float16, "table_type": np.float16},
        {"pairs": 0, "head_dim": 24},
        {"head_dim": 96, "pairs": 12},
        {"head_dim": 256, "pairs": 32},
        {"interleaved": True, "table_type": BFLOAT16},
        pytest.param(
            {"pairs": 12, "head_dim": 80, "interleaved": True}, marks=pytest.mark.sanitize
        ),
    ],
    ids=str,
)
def test_the_swap_ab_kernel_takes_the_heads_of_more_rows(layers, rng, changes):
    qkv = Qkv(**{"batch": 17, "quantized": True} | changes)
    layers.check_fusion(qkv, ["rms_norm", SWAP_AB, "copy"], **qkv.inputs(rng))
