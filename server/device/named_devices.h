#pragma once

// Devices to plan for on a machine that does not have them.

#include <map>
#include <string>

#include "server/device/device_info.h"

namespace kernelwire {

// The SXM card with 80 GB.
DeviceInfo H100();

// "a100", "h100", "h200" and "cpu", which has as many threads as this machine.
std::map<std::string, DeviceInfo> NamedDevices();

}  // namespace kernelwire
