#include "server/plan/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings ElementwiseLowerings() { return {}; }

}  // namespace kernelwire::cuda
