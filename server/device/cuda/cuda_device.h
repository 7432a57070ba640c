#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/device/device.h"
#include "server/device/device_info.h"

namespace kernelwire {

// NOT_FOUND if there is no such GPU, or no driver that can run our kernels.
absl::StatusOr<DeviceInfo> DescribeCudaDevice(int ordinal);

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int ordinal);

}  // namespace kernelwire
