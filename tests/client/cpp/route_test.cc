#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/kernelwire.h"
#include "gmock/gmock.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "gtest/gtest.h"
#include "kernelwire/v1/service.grpc.pb.h"

namespace kernelwire::client {
namespace {

using ::grpc::ServerContext;

// Answers with empty messages, and notes the route that each call carried.
class Replica final : public v1::KernelService::Service {
 public:
  grpc::Status OpenLease(ServerContext* context, const v1::OpenLeaseRequest* /*request*/,
                         v1::OpenLeaseResponse* lease) override {
    lease->set_lease_id("lease");
    lease->set_route("replica-7");
    lease->set_ttl_ms(3'600'000);
    return Note("OpenLease", *context);
  }

  grpc::Status GetServerInfo(ServerContext* context, const v1::GetServerInfoRequest* /*request*/,
                             v1::GetServerInfoResponse* /*response*/) override {
    return Note("GetServerInfo", *context);
  }

  grpc::Status Upload(ServerContext* context, grpc::ServerReader<v1::UploadRequest>* /*reader*/,
                      v1::UploadResponse* /*response*/) override {
    return Note("Upload", *context);
  }

  grpc::Status CloseLease(ServerContext* context, const v1::CloseLeaseRequest* /*request*/,
                          v1::CloseLeaseResponse* /*response*/) override {
    return Note("CloseLease", *context);
  }

  std::vector<std::string> calls() {
    absl::MutexLock lock(mutex_);
    return calls_;
  }

 private:
  grpc::Status Note(std::string call, const ServerContext& context) {
    for (const auto& [key, value] : context.client_metadata()) {
      if (key == "kernelwire-route") call.append(" via ").append(value.data(), value.size());
    }
    absl::MutexLock lock(mutex_);
    calls_.push_back(call);
    return grpc::Status::OK;
  }

  absl::Mutex mutex_;
  std::vector<std::string> calls_ ABSL_GUARDED_BY(mutex_);
};

TEST(RouteTest, CallsCarryTheRouteOnceALeaseIsOpen) {
  Replica replica;
  int port = 0;
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
          .RegisterService(&replica)
          .BuildAndStart();
  {
    const Client client = Client::Connect(absl::StrCat("127.0.0.1:", port)).value();
    EXPECT_TRUE(client.Upload(HostTensor::FromNumbers(DataType::kInt8, {1}, {1})).ok());
    EXPECT_TRUE(client.GetServerInfo().ok());
  }
  EXPECT_THAT(replica.calls(),
              testing::ElementsAre("GetServerInfo", "OpenLease", "Upload via replica-7",
                                   "GetServerInfo via replica-7", "CloseLease via replica-7"));
}

}  // namespace
}  // namespace kernelwire::client
