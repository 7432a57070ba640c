#include "server/engine/tensors/download.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"
#include "server/engine/tensors/transfers.h"

namespace kernelwire {

absl::Status Download::Open(const v1::DownloadRequest& request) {
  ABSL_ASSIGN_OR_RETURN(
      const TensorStore::Tensor tensor,
      store_.leases().FindTensor(caller_.tenant, request.tensor_id(), "tensor_id"));
  if (request.offset_bytes() < 0 || request.offset_bytes() > tensor->size_bytes()) {
    return Refuse(Reason::kInvalidValue, "offset_bytes",
                  absl::StrFormat("offset_bytes is %d, but the tensor has %d bytes",
                                  request.offset_bytes(), tensor->size_bytes()));
  }
  const int64_t rest = tensor->size_bytes() - request.offset_bytes();
  const int64_t size_bytes = request.has_size_bytes() ? request.size_bytes() : rest;
  if (size_bytes < 0 || size_bytes > rest) {
    return Refuse(Reason::kInvalidValue, "size_bytes",
                  absl::StrFormat("size_bytes is %d, but the tensor has %d bytes from offset %d",
                                  size_bytes, rest, request.offset_bytes()));
  }
  offset_bytes_ = request.offset_bytes();
  end_bytes_ = offset_bytes_ + size_bytes;
  *next_.mutable_tensor() = Describe(*tensor);
  tensor_id_ = request.tensor_id();
  return absl::OkStatus();
}

void Download::Next(Done<v1::DownloadResponse> done) {
  const int64_t size_bytes = std::min(TensorStore::kChunkBytes, end_bytes_ - offset_bytes_);
  const int64_t offset_bytes = std::exchange(offset_bytes_, offset_bytes_ + size_bytes);
  if (size_bytes == 0) return done(std::exchange(next_, {}));
  absl::StatusOr<TensorStore::Tensor> tensor =
      store_.leases().FindTensor(caller_.tenant, tensor_id_, "tensor_id");
  if (!tensor.ok()) return done(tensor.status());

  store_.CopyChunk(
      caller_, ReadJob(*std::move(tensor), offset_bytes, size_bytes, chunk_), size_bytes,
      /*is_first=*/next_.has_tensor(), [this, done = std::move(done)](absl::Status status) mutable {
        if (!status.ok()) return done(std::move(status));
        next_.set_chunk(std::exchange(chunk_, {}));
        done(std::exchange(next_, {}));
      });
}

}  // namespace kernelwire
