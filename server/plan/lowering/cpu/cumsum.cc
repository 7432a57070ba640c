#include "server/plan/cpu/item_runner.h"
#include "server/plan/cpu/lowerings.h"
#include "server/plan/cumsum_lowering.h"

namespace kernelwire::cpu {

Lowerings CumsumLowerings() { return kCumsumLowerings<ItemRunner>; }

}  // namespace kernelwire::cpu
