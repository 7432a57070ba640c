#include "server/plan/lowering/common/indexing.h"

#include "server/plan/lowering/cpu/item_runner.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings IndexingLowerings() { return kIndexingLowerings<ItemRunner>; }

}  // namespace kernelwire::cpu
