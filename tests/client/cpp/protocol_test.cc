// What the client sends to a scripted server, for failures that a real one cannot be made to time.

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/kernelwire.h"
#include "gmock/gmock.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "gtest/gtest.h"
#include "kernelwire/v1/service.grpc.pb.h"

namespace kernelwire::client {
namespace {

using ::grpc::ServerContext;
using ::testing::ElementsAre;

constexpr int64_t kStripedBytes = 16 << 20;

// Answers with empty messages, unless a failure is due, and notes each call and its route.
class Replica final : public v1::KernelService::Service {
 public:
  grpc::Status OpenLease(ServerContext* context, const v1::OpenLeaseRequest* /*request*/,
                         v1::OpenLeaseResponse* lease) override {
    lease->set_lease_id("lease");
    lease->set_route("replica-7");
    lease->set_ttl_ms(3'600'000);
    return Answer("OpenLease", *context);
  }

  grpc::Status GetServerInfo(ServerContext* context, const v1::GetServerInfoRequest* /*request*/,
                             v1::GetServerInfoResponse* /*response*/) override {
    return Answer("GetServerInfo", *context);
  }

  grpc::Status Allocate(ServerContext* /*context*/, const v1::AllocateRequest* request,
                        v1::AllocateResponse* response) override {
    response->mutable_tensor()->set_tensor_id("tensor");
    response->mutable_tensor()->set_size_bytes(request->dims(0));
    return grpc::Status::OK;
  }

  grpc::Status Upload(ServerContext* context, grpc::ServerReader<v1::UploadRequest>* reader,
                      v1::UploadResponse* /*response*/) override {
    v1::UploadRequest first;
    reader->Read(&first);
    mutex_.LockWhen(absl::Condition(&takes_uploads_));
    mutex_.unlock();
    return Answer("Upload", *context);
  }

  grpc::Status Download(ServerContext* context, const v1::DownloadRequest* /*request*/,
                        grpc::ServerWriter<v1::DownloadResponse>* /*writer*/) override {
    return Answer("Download", *context);
  }

  grpc::Status Release(ServerContext* context, const v1::ReleaseRequest* /*request*/,
                       v1::ReleaseResponse* /*response*/) override {
    return Answer("Release", *context);
  }

  grpc::Status CloseLease(ServerContext* context, const v1::CloseLeaseRequest* /*request*/,
                          v1::CloseLeaseResponse* /*response*/) override {
    return Answer("CloseLease", *context);
  }

  grpc::Status ExecuteStream(ServerContext* /*context*/,
                             grpc::ServerReaderWriter<v1::ExecuteStreamResponse,
                                                      v1::ExecuteStreamRequest>* stream) override {
    for (v1::ExecuteStreamRequest request; stream->Read(&request);) {
      v1::ExecuteStreamResponse response;
      v1::Error error = Note(request.call().model() + (request.depends_on_previous() ? "+" : ""));
      response.mutable_result();
      if (error.code() != grpc::OK) *response.mutable_error() = std::move(error);
      stream->Write(response);
    }
    return grpc::Status::OK;
  }

  grpc::Status GetModel(ServerContext* /*context*/, const v1::GetModelRequest* request,
                        v1::GetModelResponse* response) override {
    response->mutable_generation();
    if (request->return_files()) (*response->mutable_files())["tokenizer.json"] = "{}";
    return grpc::Status::OK;
  }

  // Echoes the prompt, unless a failure is due. The model "dying" fails after that.
  grpc::Status Generate(ServerContext* context, const v1::GenerateRequest* request,
                        grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    if (grpc::Status status = Answer("Generate", *context); !status.ok()) return status;
    v1::GenerateResponse response;
    *response.mutable_tokens() = request->prompt();
    const bool dies = request->model() == "dying";
    if (!dies) response.set_finish_reason(v1::FINISH_REASON_LENGTH);
    writer->Write(response);
    return {dies ? grpc::UNAVAILABLE : grpc::OK, ""};
  }

  void FailNext(grpc::StatusCode code, std::optional<int> retry_after_ms = std::nullopt) {
    const absl::MutexLock lock(mutex_);
    failures_.emplace_back().set_code(code);
    if (retry_after_ms) failures_.back().set_retry_after_ms(*retry_after_ms);
  }

  // While it takes none, an upload is stuck with its first chunk.
  void TakeUploads(bool takes) {
    const absl::MutexLock lock(mutex_);
    takes_uploads_ = takes;
  }

  std::vector<std::string> TakeCalls() {
    const absl::MutexLock lock(mutex_);
    return std::exchange(calls_, {});
  }

 private:
  v1::Error Note(std::string call) {
    const absl::MutexLock lock(mutex_);
    calls_.push_back(std::move(call));
    if (failures_.empty()) return {};
    v1::Error error = std::move(failures_.front());
    failures_.pop_front();
    return error;
  }

  grpc::Status Answer(std::string call, ServerContext& context) {
    for (const auto& [key, value] : context.client_metadata()) {
      if (key == "kernelwire-route") call.append(" via ").append(value.data(), value.size());
    }
    const v1::Error error = Note(std::move(call));
    if (error.has_retry_after_ms()) {
      context.AddTrailingMetadata("grpc-retry-pushback-ms", absl::StrCat(error.retry_after_ms()));
    }
    return {static_cast<grpc::StatusCode>(error.code()), ""};
  }

  absl::Mutex mutex_;
  std::vector<std::string> calls_ ABSL_GUARDED_BY(mutex_);
  bool takes_uploads_ = true;
  std::deque<v1::Error> failures_ ABSL_GUARDED_BY(mutex_);
};

class ProtocolTest : public testing::Test {
 protected:
  Client Connect(const ClientOptions& options = {}) const {
    return Client::Connect(absl::StrCat("127.0.0.1:", port_), options).value();
  }

  Client ConnectWithLease(const ClientOptions& options = {}) {
    Client client = Connect(options);
    EXPECT_TRUE(client.OpenStream().ok());
    replica_.TakeCalls();
    return client;
  }

  Replica replica_;
  int port_ = 0;
  const std::unique_ptr<grpc::Server> server_ =
      grpc::ServerBuilder()
          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_)
          .RegisterService(&replica_)
          .BuildAndStart();
};

HostTensor Bytes(int64_t count) {
  return {DataType::kUint8, {count}, absl::Cord(std::string(count, 'x'))};
}

v1::ExecuteRequest CallOf(const char* model) {
  v1::ExecuteRequest request;
  request.set_model(model);
  return request;
}

TEST_F(ProtocolTest, CallsCarryTheRouteOnceALeaseIsOpen) {
  {
    const Client client = Connect();
    EXPECT_TRUE(client.Upload(Bytes(1)).ok());
    EXPECT_TRUE(client.GetServerInfo().ok());
  }
  EXPECT_THAT(
      replica_.TakeCalls(),
      ElementsAre("GetServerInfo", "OpenLease", "Upload via replica-7", "Release via replica-7",
                  "GetServerInfo via replica-7", "CloseLease via replica-7"));
}

TEST_F(ProtocolTest, ADroppedStatelessCallIsRepeatedOnAnyReplica) {
  const Client client = ConnectWithLease();
  replica_.FailNext(grpc::UNAVAILABLE);
  replica_.FailNext(grpc::INTERNAL);
  EXPECT_TRUE(client.GetServerInfo().ok());
  EXPECT_THAT(replica_.TakeCalls(),
              ElementsAre("GetServerInfo via replica-7", "GetServerInfo", "GetServerInfo"));
}

TEST_F(ProtocolTest, AGenerationIsRepeatedOnlyUntilItsFirstToken) {
  const Client client = ConnectWithLease();
  v1::GenerateRequest request;
  request.add_prompt(7);
  replica_.FailNext(grpc::UNAVAILABLE);
  EXPECT_THAT(client.GetLanguageModel("m").value().Generate(request).value().tokens(),
              ElementsAre(7));
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre("Generate via replica-7", "Generate"));

  const absl::Status status = client.GetLanguageModel("dying").value().Generate(request).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kUnavailable);
  EXPECT_TRUE(RunBegan(status));
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre("Generate via replica-7"));
}

TEST_F(ProtocolTest, AsksForAModelsFiles) {
  EXPECT_EQ(Connect().GetModelFiles("m").value().at("tokenizer.json"), "{}");
}

TEST_F(ProtocolTest, AWriteIsRepeatedAfterPushbackButNotAfterADrop) {
  const ResidentTensor tensor = ConnectWithLease().Allocate(DataType::kUint8, {1}).value();
  replica_.FailNext(grpc::RESOURCE_EXHAUSTED, /*retry_after_ms=*/1);
  replica_.FailNext(grpc::UNAVAILABLE);
  EXPECT_EQ(tensor.Write(0, Bytes(1).bytes).code(), absl::StatusCode::kUnavailable);
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre("Upload via replica-7", "Upload via replica-7"));
}

TEST_F(ProtocolTest, PushbackThatIsNegativeOrPastTheDeadlineEndsTheCall) {
  const Client client = ConnectWithLease(
      {.call_timeout = absl::Minutes(1), .retry_timeout = absl::InfiniteDuration()});
  for (const int ms : {-1, 61'000}) {
    replica_.FailNext(grpc::RESOURCE_EXHAUSTED, ms);
    EXPECT_EQ(client.GetServerInfo().status().code(), absl::StatusCode::kResourceExhausted);
    EXPECT_EQ(replica_.TakeCalls().size(), 1);
  }
}

TEST_F(ProtocolTest, AStripedUploadThatFailsReleasesItsTensor) {
  const Client client = ConnectWithLease();
  replica_.FailNext(grpc::DATA_LOSS);
  EXPECT_EQ(client.Upload(Bytes(kStripedBytes)).status().code(), absl::StatusCode::kDataLoss);
  EXPECT_THAT(replica_.TakeCalls(),
              ElementsAre("Upload via replica-7", "Upload via replica-7", "Release via replica-7"));
}

TEST_F(ProtocolTest, NothingOvertakesAWriteThatTimedOut) {
  const Client client = ConnectWithLease({.call_timeout = absl::Seconds(2)});
  const ResidentTensor tensor = client.Allocate(DataType::kUint8, {kStripedBytes}).value();
  Stream stream = client.OpenStream().value();
  v1::ExecuteRequest call = CallOf("model");
  call.add_bindings()->mutable_resident()->set_tensor_id(tensor.id());

  replica_.TakeUploads(false);
  const absl::Status written = tensor.Write(0, Bytes(kStripedBytes).bytes);
  EXPECT_EQ(written.code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_TRUE(RunBegan(written));
  EXPECT_EQ(stream.Send(call).code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre());

  replica_.TakeUploads(true);
  EXPECT_TRUE(stream.Send(call).ok());
  EXPECT_TRUE(stream.Receive().ok());
  EXPECT_THAT(replica_.TakeCalls(),
              ElementsAre("Upload via replica-7", "Upload via replica-7", "model"));
}

TEST_F(ProtocolTest, AfterAWriteWasDroppedItsTensorCanOnlyBeRead) {
  ResidentTensor tensor = ConnectWithLease().Allocate(DataType::kUint8, {1}).value();
  replica_.FailNext(grpc::UNAVAILABLE);
  EXPECT_EQ(tensor.Write(0, Bytes(1).bytes).code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(tensor.Write(0, Bytes(1).bytes).code(), absl::StatusCode::kFailedPrecondition);
  EXPECT_TRUE(tensor.Download().ok());
  EXPECT_TRUE(tensor.Release().ok());
}

TEST_F(ProtocolTest, AReleaseThatFailedIsMadeBeforeTheNextTensor) {
  const Client client = ConnectWithLease();
  replica_.FailNext(grpc::UNAVAILABLE);
  EXPECT_TRUE(client.Allocate(DataType::kUint8, {1}).ok());
  EXPECT_TRUE(client.Upload(Bytes(1)).ok());
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre("Release via replica-7", "Release via replica-7",
                                                "Upload via replica-7", "Release via replica-7"));
}

TEST_F(ProtocolTest, AStreamRepeatsARefusedCallBeforeAnyLaterOne) {
  Stream stream = ConnectWithLease().OpenStream().value();
  replica_.FailNext(grpc::OK);
  replica_.FailNext(grpc::RESOURCE_EXHAUSTED, /*retry_after_ms=*/1);
  for (const char* model : {"a", "b", "c"}) {
    ASSERT_TRUE(stream.Send(CallOf(model), {.depends_on_previous = true}).ok());
    EXPECT_TRUE(stream.Receive().ok());
  }
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre("a+", "b+", "b", "c+"));
}

TEST_F(ProtocolTest, AStreamDoesNotRepeatACallWhosePredecessorFailed) {
  Stream stream = ConnectWithLease().OpenStream().value();
  replica_.FailNext(grpc::INVALID_ARGUMENT);
  replica_.FailNext(grpc::RESOURCE_EXHAUSTED, /*retry_after_ms=*/1);
  for (const char* model : {"a", "b"}) {
    ASSERT_TRUE(stream.Send(CallOf(model), {.depends_on_previous = true}).ok());
    EXPECT_FALSE(stream.Receive().ok());
  }
  EXPECT_THAT(replica_.TakeCalls(), ElementsAre("a+", "b+"));
}

}  // namespace
}  // namespace kernelwire::client
