#include "server/plan/cuda/item_runner.h"
#include "server/plan/cuda/lowerings.h"
#include "server/plan/cumsum_lowering.h"

namespace kernelwire::cuda {

Lowerings CumsumLowerings() { return kCumsumLowerings<ItemRunner>; }

}  // namespace kernelwire::cuda
