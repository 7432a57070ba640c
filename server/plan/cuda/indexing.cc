#include "server/plan/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings IndexingLowerings() { return {}; }

}  // namespace kernelwire::cuda
