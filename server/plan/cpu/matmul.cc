#include "server/plan/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings MatmulLowerings() { return {}; }

}  // namespace kernelwire::cpu
