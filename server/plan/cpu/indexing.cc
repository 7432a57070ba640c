#include "server/plan/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings IndexingLowerings() { return {}; }

}  // namespace kernelwire::cpu
