#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/caller.h"
#include "server/engine/tensors/tensor_store.h"

namespace kernelwire {

// The messages that answer one DownloadRequest, one at a time. It must outlive each `done`.
// It holds its tensor only while it reads a chunk, so a stalled download keeps nothing alive.
class Download {
 public:
  Download(TensorStore& store, Caller caller) : store_(store), caller_(std::move(caller)) {}

  absl::Status Open(const v1::DownloadRequest& request);
  // There is always a first message, even for no bytes.
  bool has_next() const { return next_.has_tensor() || offset_bytes_ < end_bytes_; }
  void Next(Done<v1::DownloadResponse> done);

 private:
  TensorStore& store_;
  const Caller caller_;
  std::string tensor_id_;
  int64_t offset_bytes_ = 0;
  int64_t end_bytes_ = 0;
  v1::DownloadResponse next_;
  absl::Cord chunk_;
};

}  // namespace kernelwire
