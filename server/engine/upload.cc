#include "server/engine/upload.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/fault.h"
#include "server/engine/transfers.h"

namespace kernelwire {
namespace {

absl::Status NoTarget() {
  return Refuse(Reason::kAttributeNotSet, "target",
                "an upload's first message needs create or region");
}

}  // namespace

void Upload::Append(v1::UploadRequest request, StatusDone done) {
  if (tensor_ == nullptr) return Begin(std::move(request), std::move(done));
  if (request.target_case() != v1::UploadRequest::TARGET_NOT_SET) {
    return done(Refuse(Reason::kInvalidValue, "target",
                       "only an upload's first message may have create or region"));
  }
  Write(request.chunk(), std::move(done));
}

absl::StatusOr<v1::UploadResponse> Upload::Finish(absl::Status appended) {
  const Engine::Tensor tensor = std::move(tensor_);
  if (!appended.ok()) return has_written_ && !lease_id_ ? MarkRunBegan(appended) : appended;
  if (tensor == nullptr) return NoTarget();
  if (lease_id_) {
    if (caller_.cancelled.stop_requested()) return Cancelled();
    if (offset_bytes_ != tensor->size_bytes()) {
      return Refuse(Reason::kShapeMismatch, "chunk",
                    absl::StrFormat("the chunks hold %d bytes, but the tensor takes %d",
                                    offset_bytes_, tensor->size_bytes()));
    }
    ABSL_RETURN_IF_ERROR(
        engine_.leases().AddTensor(caller_.tenant, *lease_id_, "create.lease_id", tensor));
  }
  v1::UploadResponse response;
  *response.mutable_tensor() = Describe(*tensor);
  return response;
}

void Upload::Begin(v1::UploadRequest request, StatusDone done) {
  if (request.has_region()) {
    if (absl::Status opened = OpenRegion(request.region()); !opened.ok()) return done(opened);
    return Write(request.chunk(), std::move(done));
  }
  if (!request.has_create()) return done(NoTarget());

  lease_id_ = request.create().lease_id();
  auto write = [this, chunk = request.chunk(),
                done = std::move(done)](absl::StatusOr<Engine::Tensor> created) mutable {
    if (!created.ok()) return done(created.status());
    tensor_ = *std::move(created);
    Write(std::move(chunk), std::move(done));
  };
  engine_.CreateTensor(caller_, request.create(), "create.", std::move(write));
}

absl::Status Upload::OpenRegion(const v1::UploadRequest::Region& region) {
  ABSL_ASSIGN_OR_RETURN(
      Engine::Tensor tensor,
      engine_.leases().FindTensor(caller_.tenant, region.tensor_id(), "region.tensor_id"));
  if (region.offset_bytes() < 0 || region.offset_bytes() > tensor->size_bytes()) {
    return Refuse(Reason::kInvalidValue, "region.offset_bytes",
                  absl::StrFormat("region.offset_bytes is %d, but the tensor has %d bytes",
                                  region.offset_bytes(), tensor->size_bytes()));
  }
  tensor_ = std::move(tensor);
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
  has_written_ = true;
  const int64_t offset_bytes = std::exchange(offset_bytes_, offset_bytes_ + size_bytes);
  engine_.Submit(caller_, WriteJob(tensor_, offset_bytes, std::move(chunk)), size_bytes,
                 std::move(done));
}

}  // namespace kernelwire
