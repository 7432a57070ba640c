#include "server/plan/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings RowwiseLowerings() { return {}; }

}  // namespace kernelwire::cpu
