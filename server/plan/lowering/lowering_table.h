#pragma once

#include <string_view>
#include <vector>

#include "server/device/device_info.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// Every lowering of a kind of device. Those of one op are in order of preference.
Lowerings LoweringTable(DeviceKind kind);

// What PlanOptions::disabled_kernels may name on such a device, sorted.
std::vector<std::string_view> KernelNames(DeviceKind kind);

}  // namespace kernelwire
