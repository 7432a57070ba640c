#pragma once

#include <cstdint>
#include <memory>

#include "absl/strings/cord.h"
#include "server/device/resident_tensor.h"
#include "server/engine/scheduling/job.h"

// Jobs that move bytes to and from a resident tensor. The range lies within it and is not empty.

namespace kernelwire {

std::unique_ptr<Job> ZeroJob(const std::shared_ptr<const ResidentTensor>& tensor);
std::unique_ptr<Job> WriteJob(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes,
                              absl::Cord chunk);
// `chunk` must outlive the job.
std::unique_ptr<Job> ReadJob(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes,
                             int64_t size_bytes, absl::Cord& chunk);

}  // namespace kernelwire
