#include "server/engine/tensors/transfers.h"

#include <cstddef>
#include <utility>

#include "server/engine/execution/inline_tensor.h"

namespace kernelwire {
namespace {

class Transfer : public Job {
 public:
  Transfer(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes, int64_t size_bytes,
           bool is_written)
      : tensor_(std::move(tensor)),
        data_(tensor_->buffer.data() + offset_bytes),
        size_bytes_(size_bytes) {
    footprint_.Add(ResidentView{tensor_, offset_bytes, size_bytes, is_written});
  }
  ~Transfer() override {
    if (footprint_.has_writes()) tensor_->CountWrite();
  }

 protected:
  std::byte* data() const { return data_; }
  int64_t size_bytes() const { return size_bytes_; }
  const Footprint* footprint() const { return &footprint_; }
  // What lies in the host's memory is copied directly.
  int64_t staging_bytes() const { return tensor_->buffer.is_on_host() ? 0 : size_bytes_; }

 private:
  std::shared_ptr<const ResidentTensor> tensor_;
  std::byte* data_;
  int64_t size_bytes_;
  Footprint footprint_;
};

class Zero final : public Transfer {
 public:
  explicit Zero(const std::shared_ptr<const ResidentTensor>& tensor)
      : Transfer(tensor, 0, tensor->size_bytes(), /*is_written=*/true) {}

  Demands demands() const override { return {.footprints = {footprint()}}; }
  absl::Status Enqueue(const Slot& slot) override {
    return slot.stream->Zero(data(), size_bytes());
  }
};

class Write final : public Transfer {
 public:
  Write(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes, absl::Cord chunk)
      : Transfer(std::move(tensor), offset_bytes, std::ssize(chunk), /*is_written=*/true),
        chunk_(std::move(chunk)) {}

  Demands demands() const override {
    return {.buffers = {.staging_bytes = staging_bytes()},
            .stage_bytes = staging_bytes(),
            .footprints = {footprint()}};
  }
  absl::Status Stage(std::byte* staging) override {
    if (staging_bytes() > 0) CopyFromCord(std::exchange(chunk_, {}), staging);
    return absl::OkStatus();
  }
  absl::Status Enqueue(const Slot& slot) override {
    if (staging_bytes() > 0) {
      return slot.stream->CopyToDevice(data(), slot.staging.data(), size_bytes());
    }
    CopyFromCord(std::exchange(chunk_, {}), data());
    return absl::OkStatus();
  }

 private:
  absl::Cord chunk_;
};

class Read final : public Transfer {
 public:
  Read(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes, int64_t size_bytes,
       absl::Cord& chunk)
      : Transfer(std::move(tensor), offset_bytes, size_bytes, /*is_written=*/false),
        chunk_(chunk) {}

  Demands demands() const override {
    return {.buffers = {.staging_bytes = staging_bytes()},
            .collect_bytes = staging_bytes(),
            .footprints = {footprint()}};
  }
  absl::Status Enqueue(const Slot& slot) override {
    if (staging_bytes() > 0) {
      return slot.stream->CopyToHost(slot.staging.data(), data(), size_bytes());
    }
    chunk_ = CopyToCord(data(), size_bytes());
    return absl::OkStatus();
  }
  absl::Status Collect(const std::byte* staging) override {
    if (staging_bytes() > 0) chunk_ = CopyToCord(staging, size_bytes());
    return absl::OkStatus();
  }

 private:
  absl::Cord& chunk_;
};

}  // namespace

std::unique_ptr<Job> ZeroJob(const std::shared_ptr<const ResidentTensor>& tensor) {
  return std::make_unique<Zero>(tensor);
}

std::unique_ptr<Job> WriteJob(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes,
                              absl::Cord chunk) {
  return std::make_unique<Write>(std::move(tensor), offset_bytes, std::move(chunk));
}

std::unique_ptr<Job> ReadJob(std::shared_ptr<const ResidentTensor> tensor, int64_t offset_bytes,
                             int64_t size_bytes, absl::Cord& chunk) {
  return std::make_unique<Read>(std::move(tensor), offset_bytes, size_bytes, chunk);
}

}  // namespace kernelwire
