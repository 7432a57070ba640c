#pragma once

#include "server/plan/lowering.h"

namespace kernelwire::cuda {

// flash_attn on sm_90, with TMA and wgmma.
Lowering HopperAttentionLowering();

}  // namespace kernelwire::cuda
