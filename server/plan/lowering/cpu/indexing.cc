#include "server/plan/cpu/item_runner.h"
#include "server/plan/cpu/lowerings.h"
#include "server/plan/indexing_lowerings.h"

namespace kernelwire::cpu {

Lowerings IndexingLowerings() { return kIndexingLowerings<ItemRunner>; }

}  // namespace kernelwire::cpu
