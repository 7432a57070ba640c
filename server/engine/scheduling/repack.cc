#include "server/engine/scheduling/repack.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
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

// Matrices to transpose, as they lie before that.
struct Part {
  std::byte* data() const { return tensor->buffer.data() + offset_bytes; }

  std::shared_ptr<const ResidentTensor> tensor;
  int64_t offset_bytes = 0;
  Matrices matrices;
};

void TransposeOnCpu(const Part& part, const InPlaceTransposition& transposition,
                    cpu::Workers& workers) {
  constexpr int64_t kTaskItems = 1 << 16;
  std::vector<std::byte> scratch(
      std::min(part.matrices.size_bytes(), InPlaceTransposition::kScratchBytes));
  transposition.ForEachCopy(part.data(), scratch.data(), [&](const BoxCopy& copy) {
    workers.ParallelFor(copy.items(), kTaskItems, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) copy(item);
    });
  });
}

class RepackJob final : public Job {
 public:
  explicit RepackJob(std::vector<Part> parts) : parts_(std::move(parts)) {
    for (const Part& part : parts_) {
      footprint_.Add({part.data(), part.data() + part.matrices.size_bytes()}, /*is_written=*/true);
    }
  }

  Demands demands() const override { return {.footprints = {&footprint_}}; }
  bool EnqueuesQuickly(const Slot& /*slot*/) override { return false; }

  // Later jobs would read scrambled weights after a failure, so that counts as the device's loss.
  absl::Status Enqueue(const Slot& slot) override {
    const LaunchContext where = slot.stream->launch_context();
    cudaError_t error = cudaSuccess;
    for (const Part& part : parts_) {
      const auto transposition = InPlaceTransposition::Of(part.matrices);
      if (!transposition) return absl::UnavailableError("weights cannot be repacked");
      if (where.workers != nullptr) {
        TransposeOnCpu(part, *transposition, *where.workers);
        continue;
      }
      transposition->ForEachCopy(part.data(), where.blas_workspace.data(),
                                 [&](const BoxCopy& copy) {
                                   if (error == cudaSuccess)
                                     error = cuda::LaunchBoxCopy(copy, where.cuda_stream);
                                 });
    }
    if (error == cudaSuccess) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("repacking weights: ", cudaGetErrorString(error)));
  }

 private:
  std::vector<Part> parts_;
  Footprint footprint_;
};

// Restores the repacked parts that are in the view's way, and then repacks its own.
void Arrange(const ResidentView& view, std::vector<Part>& parts) {
  ResidentTensor::Repacked& repacked = view.tensor->repacked;
  const int64_t end_bytes = view.offset_bytes + view.size_bytes;
  for (auto next = repacked.upper_bound(view.offset_bytes); next != repacked.end();
       next = repacked.erase(next)) {
    const auto& [next_end_bytes, matrices] = *next;
    const int64_t offset_bytes = next_end_bytes - matrices.size_bytes();
    if (offset_bytes >= end_bytes) break;
    if (next_end_bytes == end_bytes && matrices == view.repacked) return;
    parts.push_back({view.tensor, offset_bytes, matrices.Transposed()});
  }
  if (!view.repacked) return;
  repacked[end_bytes] = *view.repacked;
  parts.push_back({view.tensor, view.offset_bytes, *view.repacked});
}

}  // namespace

// One job takes all the parts, since the scheduler compares each job with those before it.
void ArrangeFor(const Footprint& footprint, std::vector<Repack>& repacks) {
  std::vector<Part> parts;
  for (const ResidentView& view : footprint.views()) {
    if (view.size_bytes > 0) Arrange(view, parts);
  }
  if (parts.empty()) return;
  // Up to three stages, each to the scratch and back.
  constexpr double kTrips = 12;
  Cost cost = {.nodes = static_cast<double>(parts.size())};
  for (const Part& part : parts)
    cost.bytes += kTrips * static_cast<double>(part.matrices.size_bytes());
  repacks.push_back({std::make_unique<RepackJob>(std::move(parts)), cost});
}

}  // namespace kernelwire
