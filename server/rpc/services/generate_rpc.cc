#include <memory>
#include <utility>

#include "server/rpc/services/kernel_service.h"
#include "server/rpc/services/token_stream_rpc.h"

namespace kernelwire {
namespace {

class GenerateRpc final : public TokenStreamRpc {
 public:
  using TokenStreamRpc::TokenStreamRpc;

 private:
  void Begin() override {
    ReadRequest([this](grpc::ByteBuffer& bytes) {
      v1::GenerateRequest request;
      if (const absl::Status parsed = Parse(bytes, request); !parsed.ok()) return Finish(parsed);
      if (request.buffer_output()) BufferOutput();
      route().engine.Generate(
          caller(), std::move(request),
          [this](v1::GenerateResponse message) { Queue(std::move(message)); },
          [this, self = shared_from_this()](absl::Status status) { End(std::move(status)); });
    });
  }

  absl::StatusOr<grpc::ByteBuffer> Encode(const v1::GenerateResponse& message) override {
    return Serialize(message);
  }
  void Succeed() override { Finish(absl::OkStatus()); }
};

}  // namespace

std::shared_ptr<Rpc> NewGenerateRpc(const Route& route) {
  return std::make_shared<GenerateRpc>(route);
}

}  // namespace kernelwire
