#include "server/plan/lowering/common/cumsum.h"

#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings CumsumLowerings() { return kCumsumLowerings<ItemRunner>; }

}  // namespace kernelwire::cuda
