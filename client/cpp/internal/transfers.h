#pragma once

#include <cstdint>
#include <stop_token>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "client/cpp/internal/transport.h"
#include "kernelwire/v1/service.pb.h"

// Moves tensors' bytes in chunks, which gRPC shares with the cords instead of copying.
namespace kernelwire::client {

inline constexpr int64_t kChunkBytes = 1 << 20;

// How many connections an upload of this size is worth.
int StripeCount(const ClientOptions& options, int64_t size_bytes);

// Sends an upload's messages, and says whether any has left. `target` says where the bytes go. A
// stop ends the upload early.
bool SendChunks(const Transport& transport, grpc::ClientWriter<v1::UploadRequest>& writer,
                v1::UploadRequest target, const absl::Cord& bytes,
                const std::stop_token& stop = {});

// Makes a tensor, over one connection.
absl::StatusOr<v1::UploadResponse> UploadNew(Transport& transport, v1::AllocateRequest tensor,
                                             const absl::Cord& bytes);

absl::StatusOr<absl::Cord> Download(Transport& transport, const v1::DownloadRequest& request);

}  // namespace kernelwire::client
