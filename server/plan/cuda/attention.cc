#include "server/plan/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings AttentionLowerings() { return {}; }

}  // namespace kernelwire::cuda
