#include "server/plan/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings ElementwiseLowerings() { return {}; }

}  // namespace kernelwire::cpu
