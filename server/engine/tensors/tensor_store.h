#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "kernelwire/v1/service.pb.h"
#include "server/engine/admission/admission.h"
#include "server/engine/execution/executor.h"
#include "server/engine/tensors/lease_table.h"
#include "server/engine/tensors/tensor_allocator.h"

namespace kernelwire {

// What clients keep on the server between calls: resident tensors, the plans that are bound to
// them, and the leases that own both. A tensor's memory is freed once it has been released, or its
// lease has ended, and the last call that uses it has finished. Thread-safe, and never blocks.
class TensorStore {
 public:
  using Tensor = std::shared_ptr<const ResidentTensor>;

  // The usual size of a transfer's chunk, well within what a stock gRPC client accepts.
  static constexpr int64_t kChunkBytes = int64_t{1} << 20;

  TensorStore(Admission& admission, Executor& executor, TaskQueue& workers, const Limits& limits,
              LeaseTable::Clock clock);

  // Gives the request's lease a tensor of zeros.
  void Allocate(const Caller& caller, const v1::AllocateRequest& request,
                Done<v1::AllocateResponse> done);
  // Fixes the request's tensors to a plan, and gives the result to the request's lease.
  absl::StatusOr<v1::BindResponse> Bind(const Caller& caller, NamedPlan named,
                                        const v1::BindRequest& request);

  // What Upload and Download are made of. A transfer has no one ticket, so these admit themselves.
  //
  // A tensor that may hold anything and that no lease owns yet. Faults name `field_prefix` first.
  void Create(const Caller& caller, const v1::AllocateRequest& request,
              std::string_view field_prefix, Done<Tensor> done);
  // Runs the job that copies a chunk of `bytes`. A refusal would waste all the chunks before, so
  // overload stops only the first, and later ones of an unusual size.
  void CopyChunk(const Caller& caller, std::unique_ptr<Job> job, int64_t bytes, bool is_first,
                 StatusDone done);

  // Ends the expired leases, and the allocations that wait for a caller who has given up.
  void DropExpired();
  // Ends every allocation that waits for memory.
  void FailWaiting(const absl::Status& reason) { allocator_.RetryWaiting(reason); }

  LeaseTable& leases() { return leases_; }
  const Quota& resident_bytes() const { return allocator_.bytes(); }

 private:
  Admission& admission_;
  Scheduler& scheduler_;
  TensorAllocator allocator_;
  LeaseTable leases_;
};

v1::ResidentTensor Describe(const ResidentTensor& tensor);

}  // namespace kernelwire
