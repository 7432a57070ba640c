#include "server/device/device.h"

namespace kernelwire {

absl::Status Stream::Fetch(std::byte* to, const std::byte* pinned, int64_t bytes) {
  absl::Status status = to == pinned ? absl::OkStatus() : CopyToDevice(to, pinned, bytes);
  fetched_ = std::chrono::steady_clock::now();
  return status;
}

absl::Status Stream::Deliver(std::byte* pinned, const std::byte* from, int64_t bytes) {
  delivering_ = std::chrono::steady_clock::now();
  return pinned == from ? absl::OkStatus() : CopyToHost(pinned, from, bytes);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): overrides may keep it.
absl::StatusOr<std::unique_ptr<CapturedGraph>> Stream::Capture(Work /*work*/) {
  return absl::UnimplementedError("this device cannot capture graphs");
}

}  // namespace kernelwire
