#include "server/rpc/raw_service.h"

#include "absl/strings/str_cat.h"

namespace kernelwire {
namespace {

using grpc::internal::RpcMethod;

RpcMethod::RpcType TypeOf(const google::protobuf::MethodDescriptor& method) {
  if (method.client_streaming()) {
    return method.server_streaming() ? RpcMethod::BIDI_STREAMING : RpcMethod::CLIENT_STREAMING;
  }
  return method.server_streaming() ? RpcMethod::SERVER_STREAMING : RpcMethod::NORMAL_RPC;
}

}  // namespace

RawService::RawService(const google::protobuf::ServiceDescriptor& descriptor) {
  for (int index = 0; index < descriptor.method_count(); ++index) {
    const google::protobuf::MethodDescriptor& method = *descriptor.method(index);
    paths_.push_back(absl::StrCat("/", descriptor.full_name(), "/", method.name()));
    AddMethod(new grpc::internal::RpcServiceMethod(paths_.back().c_str(), TypeOf(method), nullptr));
    MarkMethodRaw(index);
  }
}

}  // namespace kernelwire
