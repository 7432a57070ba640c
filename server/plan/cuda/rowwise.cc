#include "server/plan/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings RowwiseLowerings() { return {}; }

}  // namespace kernelwire::cuda
