#include "server/plan/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings MatmulLowerings() { return {}; }

}  // namespace kernelwire::cuda
