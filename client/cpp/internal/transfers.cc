#include "client/cpp/internal/transfers.h"

#include <algorithm>
#include <cstdint>
#include <stop_token>
#include <utility>

#include "absl/status/status_macros.h"

namespace kernelwire::client {
namespace {

// A shorter stripe would not repay its thread and its RPC.
constexpr int64_t kMinStripeBytes = 8 * kChunkBytes;

}  // namespace

int StripeCount(const ClientOptions& options, int64_t size_bytes) {
  const int64_t count = std::min<int64_t>(size_bytes / kMinStripeBytes, options.upload_connections);
  return std::max(static_cast<int>(count), 1);
}

bool SendChunks(const Transport& transport, grpc::ClientWriter<v1::UploadRequest>& writer,
                v1::UploadRequest target, const absl::Cord& bytes, const std::stop_token& stop) {
  const int64_t step = std::clamp<int64_t>(transport.max_message_bytes() / 2, 1, kChunkBytes);
  v1::UploadRequest request = std::move(target);
  size_t offset = 0;
  do {
    request.set_chunk(bytes.Subcord(offset, step));
    if (!writer.Write(request)) break;  // Finish tells why.
    request.clear_target();
    offset += step;
  } while (offset < bytes.size() && !stop.stop_requested());
  writer.WritesDone();
  return offset > 0;
}

absl::StatusOr<v1::UploadResponse> UploadNew(Transport& transport, v1::AllocateRequest tensor,
                                             const absl::Cord& bytes) {
  v1::UploadRequest target;
  *target.mutable_create() = std::move(tensor);
  v1::UploadResponse response;
  const auto attempt = [&](grpc::ClientContext& context) {
    const auto writer = transport.stub().Upload(&context, &response);
    SendChunks(transport, *writer, target, bytes);
    return writer->Finish();
  };
  ABSL_RETURN_IF_ERROR(
      transport.Run(Idempotence::kNone, transport.options().call_timeout, attempt));
  return response;
}

absl::StatusOr<absl::Cord> Download(Transport& transport, const v1::DownloadRequest& request) {
  absl::Cord bytes;
  const auto attempt = [&](grpc::ClientContext& context) {
    bytes.Clear();
    const auto reader = transport.stub().Download(&context, request);
    for (v1::DownloadResponse response; reader->Read(&response);) bytes.Append(response.chunk());
    return reader->Finish();
  };
  ABSL_RETURN_IF_ERROR(
      transport.Run(Idempotence::kReadOnly, transport.options().call_timeout, attempt));
  return bytes;
}

}  // namespace kernelwire::client
