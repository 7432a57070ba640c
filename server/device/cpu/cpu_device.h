#pragma once

#include <memory>

#include "server/device/device.h"

namespace kernelwire {

// The host as a device. Each stream is a thread, and a kernel spreads over up to `threads` of them.
std::unique_ptr<Device> OpenCpuDevice(int threads);

}  // namespace kernelwire
