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
      const absl::Status parsed = Parse(bytes, request);
      parsed.ok() ? Stream(caller(), std::move(request)) : Finish(parsed);
    });
  }

  absl::StatusOr<grpc::ByteBuffer> Encode(const v1::GenerateResponse& message) override {
    return Serialize(message);
  }
};

}  // namespace

std::shared_ptr<Rpc> NewGenerateRpc(const Route& route) {
  return std::make_shared<GenerateRpc>(route);
}

}  // namespace kernelwire
