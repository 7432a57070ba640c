#include "server/engine/scheduling/repack.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/common/transposition.h"
#include "kernels/cpu/workers.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "kernels/cuda/matmul/portable/repack.h"

namespace kernelwire {
namespace {

// A stream's cuBLASLt workspace is idle during such a job, and serves as its scratch.
static_assert(InPlaceTransposition::kScratchBytes <= cuda::BlasLt::kWorkspaceBytes);

class RepackJob final : public Job {
 public:
  RepackJob(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes,
            const Matrices& matrices)
      : tensor_(std::move(tensor)),
        data_(tensor_->buffer.data() + offset_bytes),
        matrices_(matrices) {
    footprint_.Add({data_, data_ + matrices.size_bytes()}, /*is_written=*/true);
  }

  Demands demands() const override { return {.footprints = {&footprint_}}; }
  bool EnqueuesQuickly(const Slot& /*slot*/) override { return false; }

  // Later jobs would read scrambled weights after a failure, so that counts as the device's loss.
  absl::Status Enqueue(const Slot& slot) override {
    const std::optional<InPlaceTransposition> transposition = InPlaceTransposition::Of(matrices_);
    if (!transposition) return absl::UnavailableError("weights cannot be repacked");
    const LaunchContext where = slot.stream->launch_context();
    if (where.workers != nullptr) {
      RunOnCpu(*transposition, *where.workers);
      return absl::OkStatus();
    }
    cudaError_t error = cudaSuccess;
    transposition->ForEachCopy(data_, where.blas_workspace.data(), [&](const BoxCopy& copy) {
      if (error == cudaSuccess) error = cuda::LaunchBoxCopy(copy, where.cuda_stream);
    });
    if (error == cudaSuccess) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("repacking weights: ", cudaGetErrorString(error)));
  }

 private:
  void RunOnCpu(const InPlaceTransposition& transposition, cpu::Workers& workers) const {
    constexpr int64_t kTaskItems = 1 << 16;
    std::vector<std::byte> scratch(
        std::min(matrices_.size_bytes(), InPlaceTransposition::kScratchBytes));
    transposition.ForEachCopy(data_, scratch.data(), [&](const BoxCopy& copy) {
      workers.ParallelFor(copy.items(), kTaskItems, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) copy(item);
      });
    });
  }

  std::shared_ptr<const ResidentTensor> tensor_;
  std::byte* data_;
  Matrices matrices_;
  Footprint footprint_;
};

Repack Transpose(const ResidentView& view, int64_t offset_bytes, const Matrices& matrices) {
  // Up to three stages, each to the scratch and back.
  constexpr double kTrips = 12;
  return {std::make_unique<RepackJob>(view.tensor, offset_bytes, matrices),
          {.bytes = kTrips * static_cast<double>(matrices.size_bytes())}};
}

void Arrange(const ResidentView& view, std::vector<Repack>& repacks) {
  ResidentTensor::Repacked& parts = view.tensor->repacked;
  const int64_t end_bytes = view.offset_bytes + view.size_bytes;
  for (auto part = parts.upper_bound(view.offset_bytes); part != parts.end();
       part = parts.erase(part)) {
    const auto& [part_end_bytes, matrices] = *part;
    const int64_t offset_bytes = part_end_bytes - matrices.size_bytes();
    if (offset_bytes >= end_bytes) break;
    if (part_end_bytes == end_bytes && matrices == view.repacked) return;
    repacks.push_back(Transpose(view, offset_bytes, matrices.Transposed()));
  }
  if (!view.repacked) return;
  parts[end_bytes] = *view.repacked;
  repacks.push_back(Transpose(view, view.offset_bytes, *view.repacked));
}

}  // namespace

void ArrangeFor(const Footprint& footprint, std::vector<Repack>& repacks) {
  for (const ResidentView& view : footprint.views()) {
    if (view.size_bytes > 0) Arrange(view, repacks);
  }
}

}  // namespace kernelwire
