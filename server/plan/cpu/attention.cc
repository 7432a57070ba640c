#include "server/plan/cpu/lowerings.h"

namespace kernelwire::cpu {

Lowerings AttentionLowerings() { return {}; }

}  // namespace kernelwire::cpu
