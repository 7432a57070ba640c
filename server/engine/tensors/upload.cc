#include "server/engine/tensors/upload.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"
#include "server/engine/tensors/transfers.h"

namespace kernelwire {
namespace {

absl::Status NoTarget() {
  return Refuse(Reason::kAttributeNotSet, "target",
                "an upload's first message needs create or region");
}

}  // namespace

void Upload::Append(v1::UploadRequest request, StatusDone done) {
  if (!tensor_) return Begin(std::move(request), std::move(done));
  if (request.target_case() != v1::UploadRequest::TARGET_NOT_SET) {
    return done(Refuse(Reason::kInvalidValue, "target",
                       "only an upload's first message may have create or region"));
  }
  Write(request.chunk(), std::move(done));
}

absl::StatusOr<v1::UploadResponse> Upload::Finish(absl::Status appended) {
  abandon_on_cancel_.reset();
  if (!tensor_) return appended.ok() ? NoTarget() : appended;
  if (appended.ok() && lease_id_) appended = CheckNewTensor();
  if (appended.ok()) {
    v1::UploadResponse response;
    *response.mutable_tensor() = *tensor_;
    return response;
  }
  if (!lease_id_) return has_written_ ? MarkRunBegan(appended) : appended;
  Abandon();
  return appended;
}

void Upload::Abandon() {
  if (lease_id_ && tensor_) store_.leases().Discard(tensor_->tensor_id());
}

absl::Status Upload::CheckNewTensor() {
  ABSL_RETURN_IF_ERROR(caller_.GivenUp());
  if (offset_bytes_ == tensor_->size_bytes()) return FindTensor().status();
  return Refuse(Reason::kShapeMismatch, "chunk",
                absl::StrFormat("the chunks hold %d bytes, but the tensor takes %d", offset_bytes_,
                                tensor_->size_bytes()));
}

absl::StatusOr<TensorStore::Tensor> Upload::FindTensor() {
  ABSL_RETURN_IF_ERROR(caller_.GivenUp());
  LeaseTable& leases = store_.leases();
  if (lease_id_) ABSL_RETURN_IF_ERROR(leases.Check(caller_.tenant, *lease_id_, "create.lease_id"));
  return leases.FindTensor(caller_.tenant, tensor_->tensor_id(),
                           lease_id_ ? "create" : "region.tensor_id");
}

void Upload::Begin(v1::UploadRequest request, StatusDone done) {
  if (request.has_region()) {
    if (absl::Status opened = OpenRegion(request.region()); !opened.ok()) return done(opened);
    return Write(request.chunk(), std::move(done));
  }
  if (!request.has_create()) return done(NoTarget());

  lease_id_ = request.create().lease_id();
  auto write = [this, chunk = request.chunk(),
                done = std::move(done)](absl::StatusOr<TensorStore::Tensor> created) mutable {
    if (!created.ok()) return done(created.status());
    v1::ResidentTensor described = Describe(**created);
    const absl::Status added = store_.leases().AddTensor(caller_.tenant, *lease_id_,
                                                         "create.lease_id", *std::move(created));
    if (!added.ok()) return done(added);
    tensor_ = std::move(described);
    abandon_on_cancel_.emplace(caller_.cancelled, [this] { Abandon(); });
    Write(std::move(chunk), std::move(done));
  };
  store_.Create(caller_, request.create(), "create.", std::move(write));
}

absl::Status Upload::OpenRegion(const v1::UploadRequest::Region& region) {
  ABSL_ASSIGN_OR_RETURN(
      const TensorStore::Tensor tensor,
      store_.leases().FindTensor(caller_.tenant, region.tensor_id(), "region.tensor_id"));
  if (region.offset_bytes() < 0 || region.offset_bytes() > tensor->size_bytes()) {
    return Refuse(Reason::kInvalidValue, "region.offset_bytes",
                  absl::StrFormat("region.offset_bytes is %d, but the tensor has %d bytes",
                                  region.offset_bytes(), tensor->size_bytes()));
  }
  tensor_ = Describe(*tensor);
  offset_bytes_ = region.offset_bytes();
  return absl::OkStatus();
}

void Upload::Write(absl::Cord chunk, StatusDone done) {
  const int64_t size_bytes = std::ssize(chunk);
  if (size_bytes == 0) return done(absl::OkStatus());
  if (size_bytes > tensor_->size_bytes() - offset_bytes_) {
    return done(Refuse(Reason::kShapeMismatch, "chunk",
                       absl::StrFormat("a chunk of %d bytes at offset %d runs past the tensor's %d",
                                       size_bytes, offset_bytes_, tensor_->size_bytes())));
  }
  absl::StatusOr<TensorStore::Tensor> tensor = FindTensor();
  if (!tensor.ok()) return done(tensor.status());
  const bool is_first = !std::exchange(has_written_, true);
  const int64_t offset_bytes = std::exchange(offset_bytes_, offset_bytes_ + size_bytes);
  store_.CopyChunk(caller_, WriteJob(*std::move(tensor), offset_bytes, std::move(chunk)),
                   size_bytes, is_first, std::move(done));
}

}  // namespace kernelwire
