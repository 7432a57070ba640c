#include "server/plan/lowering/common/indexing.h"

#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {

Lowerings IndexingLowerings() { return kIndexingLowerings<ItemRunner>; }

}  // namespace kernelwire::cuda
