#include "server/plan/cuda/item_runner.h"
#include "server/plan/cuda/lowerings.h"
#include "server/plan/indexing_lowerings.h"

namespace kernelwire::cuda {

Lowerings IndexingLowerings() { return kIndexingLowerings<ItemRunner>; }

}  // namespace kernelwire::cuda
