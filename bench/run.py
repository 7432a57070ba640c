#!/usr/bin/env python3
"""Times kernelwire beside its peers, case by case, and checks its results. Most need a CUDA GPU.

Prints tab-separated rows of case, implementation, time, rate and our kernels, then the speed-ups'
geometric means. docs/performance.md describes the method.
"""

import argparse
import shlex
import sys
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))  # For the accuracy rule.

import torch

from harness import loopback
from harness.timing import Report
from suites import (
    attention,
    attention_prefill,
    attention_sweep,
    batching,
    decoder_layer,
    dense,
    encoders,
    experts,
    fp8,
    gateway,
    generation,
    language_models,
    latent_attention,
    layouts,
    matmul_sweep,
    modules,
    portable_attention,
    quantized,
    rows,
    sampling,
    service,
    sharing,
    speculation,
)

SUITES = {
    "prefill": attention.prefill,
    "decode": attention.decode,
    "serving": attention.serving,
    "variants": attention.variants,
    "options": attention.options,
    "masks": attention_prefill.masks,
    "short": attention_prefill.short,
    "prompts": attention_prefill.prompts,
    "uneven": attention.uneven,
    "portable": attention.portable,
    "portable_decode": portable_attention.portable_decode,
    "float32": portable_attention.float32,
    "latent": latent_attention.latent,
    "sweep": attention_sweep.sweep,
    "gemm": dense.gemm,
    "decoder_layer": decoder_layer.decoder_layer,
    "matmul_sweep": matmul_sweep.sweep,
    "layouts": layouts.layouts,
    "quantized": quantized.quantized,
    "fp8": fp8.fp8,
    "experts": experts.experts,
    "swiglu": dense.swiglu,
    "encoder": dense.encoder,
    "encoders": encoders.encoders,
    "modules": modules.modules,
    "pointwise": dense.pointwise,
    "rows": rows.rows,
    "sampling": sampling.sampling,
    "compile": service.compile_time,
    "generate": generation.generate,
    "scheduling": generation.scheduling,
    "saturated": generation.saturated,
    "language_models": language_models.language_models,
    "speculation": speculation.speculation,
    "gateway": gateway.gateway,
    "rpc": service.rpc,
    "throughput": service.throughput,
    "batching": batching.batching,
    "upload": service.upload,
    "idle": service.idle,
    "neighbours": sharing.neighbours,
    "graph_size": sharing.graph_size,
}
RUN_WITHOUT_GPU = {"speculation", "neighbours", "graph_size"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--server-flags", default="", help="more flags for each server")
    parser.add_argument("--client-flags", default="", help="more flags for the C++ client")
    parser.add_argument(
        "--sweep-cases", type=int, default=attention_sweep.CASES, help="how many the sweep takes"
    )
    args = parser.parse_args()
    attention_sweep.CASES = args.sweep_cases
    loopback.SERVER_FLAGS += shlex.split(args.server_flags)
    loopback.CLIENT_FLAGS += shlex.split(args.client_flags)
    suites = args.suites or list(SUITES)
    if unknown := [name for name in suites if name not in SUITES]:
        parser.error(f"no suite is named {', '.join(unknown)}")
    has_gpu = torch.cuda.is_available()
    if not has_gpu and not RUN_WITHOUT_GPU.issuperset(suites):
        parser.error("this needs a CUDA GPU, and a PyTorch that was built for it")

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    versions = f"torch {torch.__version__} cudnn {torch.backends.cudnn.version()}"
    print("#", torch.cuda.get_device_name() if has_gpu else "CPU", versions)
    report = Report()
    with torch.no_grad():
        for name in suites:
            SUITES[name](report)
    report.summarize()


if __name__ == "__main__":
    main()
