#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/device/device.h"
#include "server/device/device_info.h"

namespace kernelwire {

// Fails if the GPU is not usable: it is missing or too old, or so is its driver, or cuBLASLt is
// not installed.
absl::StatusOr<DeviceInfo> DescribeCudaDevice(int ordinal);

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int ordinal);

}  // namespace kernelwire
