#include "server/device/named_devices.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <thread>

namespace kernelwire {
namespace {

DeviceInfo A100() {
  return {.kind = DeviceKind::kCuda,
          .name = "NVIDIA A100",
          .compute_capability = 80,
          .processors = 108,
          .memory_bytes = int64_t{80} << 30,
          .l2_bytes = 40 << 20,
          .shared_memory_bytes = 163 << 10,
          .blas_errata = {.compute_capability = 80}};
}

// The H100's chip, with more memory.
DeviceInfo H200() {
  DeviceInfo info = H100();
  info.name = "NVIDIA H200";
  info.memory_bytes = int64_t{140} << 30;
  return info;
}

DeviceInfo Cpu() {
  const auto threads = static_cast<int>(std::thread::hardware_concurrency());
  return {.kind = DeviceKind::kCpu, .name = "CPU", .processors = std::max(threads, 1)};
}

}  // namespace

DeviceInfo H100() {
  return {.kind = DeviceKind::kCuda,
          .name = "NVIDIA H100",
          .compute_capability = 90,
          .processors = 132,
          .memory_bytes = int64_t{80} << 30,
          .l2_bytes = 50 << 20,
          .shared_memory_bytes = 227 << 10,
          .blas_errata = {.compute_capability = 90}};
}

std::map<std::string, DeviceInfo> NamedDevices() {
  return {{"a100", A100()}, {"h100", H100()}, {"h200", H200()}, {"cpu", Cpu()}};
}

}  // namespace kernelwire
