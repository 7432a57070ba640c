#include "server/plan/lowering/common/cumsum.h"

#include "server/plan/lowering/cpu/item_runner.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings CumsumLowerings() { return kCumsumLowerings<ItemRunner>; }

}  // namespace kernelwire::cpu
