#include "server/rpc/transport/raw_service.h"

#include "absl/strings/str_cat.h"

namespace kernelwire {

RawService::RawService(const google::protobuf::ServiceDescriptor& descriptor) {
  for (int index = 0; index < descriptor.method_count(); ++index) {
    const google::protobuf::MethodDescriptor& method = *descriptor.method(index);
    paths_.push_back(absl::StrCat("/", descriptor.full_name(), "/", method.name()));
    AddMethod(new grpc::internal::RpcServiceMethod(
        paths_.back().c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(index);
  }
}

}  // namespace kernelwire
