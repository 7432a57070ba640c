#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/caller.h"
#include "server/engine/tensors/tensor_store.h"

namespace kernelwire {

// One stream of UploadRequests. Calls to it must not overlap, and it must outlive each `done`.
//
// It holds its tensor only while a chunk is on its way, so a stalled upload keeps nothing past the
// lease's end. A new tensor is the lease's from the start; nobody learns its id until it is full.
class Upload {
 public:
  Upload(TensorStore& store, Caller caller) : store_(store), caller_(std::move(caller)) {}

  // The first message must be done before the second comes. Later ones may be in flight together.
  void Append(v1::UploadRequest request, StatusDone done);
  // Once every message is done; `appended` is the first error among them. Releases a new tensor
  // unless it returns its id.
  absl::StatusOr<v1::UploadResponse> Finish(absl::Status appended);
  // Releases a new tensor, whose id has not reached the caller.
  void Abandon();

 private:
  void Begin(v1::UploadRequest request, StatusDone done);
  absl::Status OpenRegion(const v1::UploadRequest::Region& region);
  void Write(absl::Cord chunk, StatusDone done);
  absl::StatusOr<TensorStore::Tensor> FindTensor();
  absl::Status CheckNewTensor();

  TensorStore& store_;
  const Caller caller_;
  std::optional<v1::ResidentTensor> tensor_;
  std::optional<std::string> lease_id_;  // For a new tensor.
  int64_t offset_bytes_ = 0;
  bool has_written_ = false;
  // Until Finish. It does not wait for the chunks, so that a retry finds the tensor released.
  std::optional<std::stop_callback<std::function<void()>>> abandon_on_cancel_;
};

}  // namespace kernelwire
