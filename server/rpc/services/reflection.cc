#include "server/rpc/services/reflection.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/die_if_null.h"
#include "google/protobuf/descriptor.pb.h"
#include "services/reflection.pb.h"

namespace kernelwire {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::DescriptorPool;
using google::protobuf::FieldDescriptor;
using google::protobuf::FileDescriptor;
using google::protobuf::FileDescriptorProto;
using google::protobuf::ServiceDescriptor;
using Request = grpc::reflection::v1::ServerReflectionRequest;
using Response = grpc::reflection::v1::ServerReflectionResponse;

// With all that it imports.
void AddFile(const FileDescriptor& file, absl::flat_hash_set<const FileDescriptor*>& added,
             Response& response) {
  if (!added.insert(&file).second) return;
  FileDescriptorProto proto;
  file.CopyTo(&proto);
  response.mutable_file_descriptor_response()->add_file_descriptor_proto(proto.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i) AddFile(*file.dependency(i), added, response);
}

const FileDescriptor* FindFile(const DescriptorPool& pool, const Request& request) {
  if (request.has_file_by_filename()) return pool.FindFileByName(request.file_by_filename());
  if (request.has_file_containing_symbol()) {
    return pool.FindFileContainingSymbol(request.file_containing_symbol());
  }
  const auto& wanted = request.file_containing_extension();
  const Descriptor* type = pool.FindMessageTypeByName(wanted.containing_type());
  const FieldDescriptor* extension =
      type ? pool.FindExtensionByNumber(type, wanted.extension_number()) : nullptr;
  return extension ? extension->file() : nullptr;
}

Response Answer(const Request& request, std::span<const std::string> services) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  Response response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;

  if (request.has_list_services()) {
    for (const std::string& name : services) {
      response.mutable_list_services_response()->add_service()->set_name(name);
    }
  } else if (const Descriptor* type =
                 pool.FindMessageTypeByName(request.all_extension_numbers_of_type())) {
    auto& numbers = *response.mutable_all_extension_numbers_response();
    numbers.set_base_type_name(type->full_name());
    std::vector<const FieldDescriptor*> extensions;
    pool.FindAllExtensions(type, &extensions);
    for (const FieldDescriptor* each : extensions) numbers.add_extension_number(each->number());
  } else if (const FileDescriptor* file = FindFile(pool, request)) {
    absl::flat_hash_set<const FileDescriptor*> added;
    AddFile(*file, added, response);
  } else {
    response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
    response.mutable_error_response()->set_error_message("no such file, symbol or extension");
  }
  return response;
}

// Reads a question, answers it, and only then reads the next.
class ReflectionRpc final : public Rpc {
 public:
  ReflectionRpc(const Route& route, std::span<const std::string> services)
      : Rpc(route), services_(services) {}

 private:
  void Begin() override {
    Read(incoming_, [this](bool ok) { ok ? OnRead() : Finish(absl::OkStatus()); });
  }

  void OnRead() {
    const Clock::time_point arrival = Clock::now();
    Request request;
    if (const absl::Status parsed = Parse(incoming_, request); !parsed.ok()) return Finish(parsed);
    const absl::StatusOr<grpc::ByteBuffer> bytes = Serialize(Answer(request, services_));
    if (!bytes.ok()) return Finish(bytes.status());
    CountStreamedCall(absl::OkStatus(), arrival);
    Write(*bytes, [this](bool ok) { ok ? Begin() : Finish(Cancelled()); });
  }

  const std::span<const std::string> services_;
  grpc::ByteBuffer incoming_;
};

// The older version, which some clients still ask for, differs only in the name of its package.
const ServiceDescriptor& AlphaService() {
  static absl::NoDestructor<DescriptorPool> pool(DescriptorPool::generated_pool());
  static const FileDescriptor* const kFile = [] {
    FileDescriptorProto file;
    Request::descriptor()->file()->CopyTo(&file);
    file.set_name("reflection_v1alpha.proto");
    file.set_package("grpc.reflection.v1alpha");
    file.add_dependency(Request::descriptor()->file()->name());
    file.clear_message_type();
    return ABSL_DIE_IF_NULL(pool->BuildFile(file));
  }();
  return *kFile->service(0);
}

}  // namespace

std::vector<ServiceDefinition> ReflectionServices(std::span<const ServiceDefinition> services) {
  const ServiceDescriptor& current = *Request::descriptor()->file()->service(0);
  std::vector<std::string> names;
  for (const ServiceDefinition& each : services) names.emplace_back(each.descriptor.full_name());
  names.emplace_back(current.full_name());

  const Route::Factory create = [names = std::move(names)](const Route& route) {
    return std::make_shared<ReflectionRpc>(route, names);
  };
  return {{current, {{"ServerReflectionInfo", create}}},
          {AlphaService(), {{"ServerReflectionInfo", create}}}};
}

}  // namespace kernelwire
