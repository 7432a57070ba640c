#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <future>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/time/clock.h"
#include "client/cpp/kernelwire.h"
#include "gmock/gmock.h"
#include "graph/validate/fault.h"
#include "gtest/gtest.h"
#include "tests/client/cpp/faults.h"
#include "tests/client/cpp/server_process.h"

#ifdef GRPCPP_CLIENT_CONTEXT_H
#error "The client's public headers must not include gRPC's."
#endif

namespace kernelwire::client {
namespace {

using ::absl_testing::IsOk;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr int64_t kMaxRows = 1 << 18;

// y = (x [rows, 2] @ w [2, 2]) * gain.
v1::Graph ScaledMatmul() {
  GraphBuilder graph;
  graph.SetIoDataType(DataType::kFloat32).SetComputeDataType(DataType::kFloat32);
  const auto x = graph.NewTensor("x").SetDims({kMaxRows, 2}).SetDimNames({"rows", ""});
  const auto w = graph.NewTensor("w").SetDims({2, 2});
  const auto gain = graph.NewTensor("gain").SetValue(1.0F).SetRuntimeValue();
  const auto xw = graph.NewTensor("xw").SetVirtual();
  graph.Add(OperationBuilder<Matmul>().Set(Matmul::kA, x).Set(Matmul::kB, w).Set(Matmul::kC, xw));
  graph.Add(OperationBuilder<Pointwise>()
                .Set(Pointwise::kMode, v1::POINTWISE_MODE_MUL)
                .Set(Pointwise::kInputs, {xw, gain})
                .Set(Pointwise::kOutput, graph.NewTensor("y")));
  return graph.Build().value();
}

HostTensor Rows(const std::vector<double>& numbers) {
  return HostTensor::FromNumbers(DataType::kFloat32, {std::ssize(numbers) / 2, 2}, numbers);
}

HostTensor Weights() { return Rows({1, 2, 3, 4}); }

// Its y is {i, 2 * i}.
Bindings Call(double i) { return Bindings().Add("x", Rows({i, 0})).Add("w", Weights()); }

std::vector<double> Y(const absl::StatusOr<Result>& result) {
  return result.value().outputs.at("y").ToNumbers();
}

class ClientTest : public testing::Test {
 protected:
  Client Connect(const ClientOptions& options = {}) {
    return Client::Connect(address_, options).value();
  }

  v1::GetServerInfoResponse::Memory Memory() { return client_.GetServerInfo().value().memory(); }

  void RestartServer() {
    server_.reset();
    server_.emplace(address_);
  }

  std::optional<ServerProcess> server_{std::in_place};
  const std::string address_ = server_->address();
  const Client client_ = Connect({.retry_timeout = absl::Minutes(2)});
  const Plan plan_ = client_.Compile(ScaledMatmul()).value();
};

TEST(HostTensorTest, CountsTheElementsOfAnOddSubByteTensor) {
  const HostTensor tensor = HostTensor::FromNumbers(DataType::kInt4, {3}, {1, -2, 7});
  EXPECT_EQ(tensor.bytes, "\xE1\x07");
  EXPECT_THAT(tensor.ToNumbers(), ElementsAre(1, -2, 7));
}

TEST_F(ClientTest, SaysWhereNoServerAnswers) {
  server_.reset();
  const absl::Status status = Client::Connect(address_).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kUnavailable);
  EXPECT_THAT(status.message(), HasSubstr("no kernelwire server answers at " + address_));
}

TEST_F(ClientTest, ATlsMistakeIsUnauthenticated) {
  const absl::Status status = Client::Connect(address_, {.tls = TlsOptions()}).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kUnauthenticated);
  ASSERT_EQ(FaultsOf(status).size(), 1);
  EXPECT_EQ(NameOf(FaultsOf(status)[0].reason), "TLS_HANDSHAKE_FAILED");
  EXPECT_FALSE(RunBegan(status));
}

TEST_F(ClientTest, CompilesAndExecutesWithoutALease) {
  EXPECT_EQ(plan_.compiled().outputs(0).name(), "y");
  EXPECT_GT(plan_.compiled().explanation().steps_size(), 0);
  const Result result =
      plan_.Execute(Bindings().Add("x", Rows({1, 0, 1, 1})).Add("w", Weights())).value();
  EXPECT_EQ(result.outputs.at("y"), Rows({1, 2, 4, 6}));
  EXPECT_EQ(Memory().leases(), 0);
}

TEST_F(ClientTest, BindsByUidAndSetsRunTimeValues) {
  EXPECT_THAT(Y(plan_.Execute(Bindings().Add(1, Rows({1, 0})).Add(2, Weights()).AddFloat(3, 0.5))),
              ElementsAre(0.5, 1));
  EXPECT_THAT(Y(plan_.Execute(Call(1).AddInteger("gain", 3))), ElementsAre(3, 6));
  EXPECT_THAT(Y(plan_.Execute(Call(1).AddBool("gain", false))), ElementsAre(0, 0));
}

TEST_F(ClientTest, ReturnsTimingsOnRequest) {
  EXPECT_FALSE(plan_.Execute(Call(1)).value().timings.has_value());
  EXPECT_GT(plan_.Execute(Call(1).ReturnTimings()).value().timings.value().device_ns(), 0);
}

TEST_F(ClientTest, ErrorsCarryEveryFault) {
  v1::Graph graph = ScaledMatmul();
  graph.mutable_tensors(0)->set_alignment(3);
  graph.mutable_tensors(1)->set_alignment(0);
  const absl::Status status = client_.Compile(graph).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  EXPECT_THAT(ReasonsAndFields(status), ElementsAre("INVALID_VALUE tensors[0].alignment",
                                                    "INVALID_VALUE tensors[1].alignment"));
}

TEST_F(ClientTest, MovesTensorsOfAnySizeBothWays) {
  for (const int64_t count : {0, 1, 1 << 18, (5 << 18) + 1, (25 << 18) + 1}) {
    std::vector<int32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    const std::string_view bytes(reinterpret_cast<const char*>(numbers.data()), count * 4);
    const HostTensor tensor{DataType::kInt32, {count}, absl::Cord(bytes)};
    EXPECT_TRUE(client_.Upload(tensor).value().Download().value() == tensor) << count;
  }
}

TEST_F(ClientTest, WritesAndReadsRegions) {
  const ResidentTensor tensor = client_.Allocate(DataType::kUint8, {6}).value();
  ASSERT_THAT(tensor.Write(2, absl::Cord("abc")), IsOk());
  EXPECT_EQ(tensor.Read(1, 3).value(), std::string("\0ab", 3));
  EXPECT_EQ(tensor.Write(5, absl::Cord("abc")).code(), absl::StatusCode::kInvalidArgument);
}

TEST_F(ClientTest, AnUploadOfTheWrongSizeLeavesNothing) {
  for (const int size_bytes : {8 << 20, 16 << 20}) {
    const HostTensor tensor{DataType::kUint8, {4}, absl::Cord(std::string(size_bytes, 'x'))};
    EXPECT_EQ(client_.Upload(tensor).status().code(), absl::StatusCode::kInvalidArgument);
    EXPECT_EQ(Memory().resident_tensors(), 0);
  }
}

TEST_F(ClientTest, TensorsAreReleasedByTheirLastOwner) {
  ResidentTensor kept = client_.Upload(Weights()).value();
  {
    ResidentTensor other = client_.Upload(Rows({5, 6})).value();
    EXPECT_EQ(Memory().resident_tensors(), 2);
    kept = std::move(other);
  }
  EXPECT_EQ(Memory().resident_tensors(), 1);
  EXPECT_EQ(kept.Download().value(), Rows({5, 6}));
  EXPECT_THAT(kept.Release(), IsOk());
  EXPECT_THAT(kept.Release(), IsOk());
  EXPECT_THAT(ReasonsAndFields(kept.Download().status()),
              ElementsAre(StartsWith("RESIDENT_TENSOR_NOT_FOUND")));
}

TEST_F(ClientTest, TheLeaseClosesAfterTheClientAndItsTensors) {
  std::optional<ResidentTensor> tensor = Connect().Upload(Weights()).value();
  EXPECT_EQ(tensor->Download().value(), Weights());
  tensor.reset();
  EXPECT_EQ(Memory().leases(), 0);
}

TEST_F(ClientTest, TheLeaseIsRenewedInTheBackground) {
  const ResidentTensor tensor = Connect({.lease_ttl = absl::Seconds(5)}).Upload(Weights()).value();
  absl::SleepFor(absl::Seconds(6));
  EXPECT_EQ(tensor.Download().value(), Weights());
}

TEST_F(ClientTest, ReadsAndWritesViewsOfResidentTensors) {
  const ResidentTensor x = client_.Upload(Rows({9, 9, 9, 9, 1, 1})).value();
  const ResidentTensor y = client_.Allocate(DataType::kFloat32, {1, 2}).value();
  const Bindings call = Bindings().Add("x", x.View({1, 2}, {}, 4)).Add("w", Weights()).Add("y", y);
  EXPECT_TRUE(plan_.Execute(call).value().outputs.empty());
  EXPECT_EQ(y.Download().value(), Rows({4, 6}));
}

TEST_F(ClientTest, BoundPlansTakeOnlyTheRestUntilATensorIsReleased) {
  ResidentTensor w = client_.Upload(Weights()).value();
  const ResidentTensor x = client_.Upload(Rows({0, 1})).value();
  const Plan bound = plan_.Bind(Bindings().Add("w", w)).value();
  EXPECT_THAT(Y(bound.Execute(Bindings().Add("x", Rows({1, 1})))), ElementsAre(4, 6));
  EXPECT_THAT(Y(bound.Bind(Bindings().Add("x", x)).value().Execute({})), ElementsAre(3, 4));

  ASSERT_THAT(w.Release(), IsOk());
  EXPECT_THAT(ReasonsAndFields(bound.Execute(Bindings().Add("x", x)).status()),
              ElementsAre(StartsWith("BOUND_PLAN_INVALIDATED")));
}

TEST_F(ClientTest, SendsTheGraphToAServerThatForgotIt) {
  RestartServer();
  EXPECT_THAT(Y(plan_.Execute(Call(1))), ElementsAre(1, 2));

  RestartServer();
  Stream stream = client_.OpenStream().value();
  ASSERT_THAT(stream.Send(plan_, Call(2)), IsOk());
  EXPECT_THAT(Y(stream.Receive()), ElementsAre(2, 4));
}

TEST_F(ClientTest, OpensANewLeaseAfterARestart) {
  const ResidentTensor lost = client_.Upload(Weights()).value();
  RestartServer();
  EXPECT_EQ(lost.Download().status().code(), absl::StatusCode::kNotFound);
  const ResidentTensor w = client_.Upload(Weights()).value();
  const Plan bound = plan_.Bind(Bindings().Add("w", w)).value();
  EXPECT_THAT(Y(bound.Execute(Bindings().Add("x", Rows({1, 1})))), ElementsAre(4, 6));
}

TEST_F(ClientTest, SaysThatTheLeaseWasLost) {
  ResidentTensor w = client_.Upload(Weights()).value();
  const Plan bound = plan_.Bind(Bindings().Add("w", w)).value();
  RestartServer();
  const auto is_lost = ElementsAre(StartsWith("LEASE_NOT_FOUND"));
  const absl::Status status = w.Download().status();
  EXPECT_THAT(ReasonsAndFields(status), is_lost);
  EXPECT_THAT(status.message(), HasSubstr("the lease was lost"));
  const Bindings x = Bindings().Add("x", Rows({1, 1}));
  EXPECT_THAT(ReasonsAndFields(bound.Execute(x).status()), is_lost);
  EXPECT_THAT(ReasonsAndFields(plan_.Bind(Bindings().Add("w", w)).status()), is_lost);
  Stream stream = client_.OpenStream().value();
  ASSERT_THAT(stream.Send(bound, x), IsOk());
  EXPECT_THAT(ReasonsAndFields(stream.Receive().status()), is_lost);
  EXPECT_THAT(w.Release(), IsOk());
}

TEST_F(ClientTest, OnlyAStatelessCallIsRepeatedWhenItsServerIsKilled) {
  const ResidentTensor y = client_.Allocate(DataType::kFloat32, {1, 2}).value();
  server_->Freeze();
  auto stateless = std::async(std::launch::async, [&] { return plan_.Execute(Call(1)); });
  auto writing = std::async(std::launch::async, [&] { return plan_.Execute(Call(1).Add("y", y)); });
  absl::SleepFor(absl::Milliseconds(100));  // Calls that start later end in the same way.
  server_.reset();
  const absl::Status status = writing.get().status();
  EXPECT_EQ(status.code(), absl::StatusCode::kUnavailable);
  EXPECT_TRUE(RunBegan(status));
  server_.emplace(address_);
  EXPECT_THAT(Y(stateless.get()), ElementsAre(1, 2));
}

TEST_F(ClientTest, ThreadsShareOneClientAndOneLease) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < 8; ++i) {
    threads.emplace_back([this, i] {
      const ResidentTensor x = client_.Upload(Rows({1.0 * i, 0})).value();
      EXPECT_THAT(Y(plan_.Execute(Bindings().Add("x", x).Add("w", Weights()))),
                  ElementsAre(i, 2 * i));
    });
  }
  threads.clear();
  EXPECT_EQ(Memory().leases(), 1);
}

TEST_F(ClientTest, AStreamAnswersPipelinedCallsInOrder) {
  for (const bool low_latency : {false, true}) {
    Stream stream = Connect({.low_latency = low_latency}).OpenStream().value();
    for (int i = 0; i < 300; ++i) ASSERT_THAT(stream.Send(plan_, Call(i)), IsOk());
    EXPECT_EQ(stream.pending(), 300);
    for (int i = 0; i < 300; ++i) ASSERT_THAT(Y(stream.Receive()), ElementsAre(i, 2 * i));
    EXPECT_EQ(stream.Receive().status().code(), absl::StatusCode::kFailedPrecondition);
  }
}

TEST_F(ClientTest, AStreamTakesMoreThanItsBuffersHoldBeforeTheFirstReceive) {
  const HostTensor x = Rows(std::vector<double>(2 * kMaxRows, 1));
  Stream stream = client_.OpenStream().value();
  for (int i = 0; i < 40; ++i) {
    ASSERT_THAT(stream.Send(plan_, Bindings().Add("x", x).Add("w", Weights())), IsOk());
  }
  while (stream.pending() > 0) ASSERT_EQ(stream.Receive().value().outputs.at("y").dims, x.dims);
}

TEST_F(ClientTest, AFailedCallIsAnsweredInItsPlaceAndFailsOnlyItsDependents) {
  Stream stream = client_.OpenStream().value();
  ASSERT_THAT(stream.Send(plan_, Bindings().Add("w", Weights())), IsOk());
  ASSERT_THAT(stream.Send(plan_, Call(1), {.depends_on_previous = true}), IsOk());
  ASSERT_THAT(stream.Send(plan_, Call(2)), IsOk());
  EXPECT_EQ(stream.Receive().status().code(), absl::StatusCode::kInvalidArgument);
  EXPECT_THAT(ReasonsAndFields(stream.Receive().status()),
              ElementsAre(StartsWith("PREVIOUS_CALL_FAILED")));
  EXPECT_THAT(Y(stream.Receive()), ElementsAre(2, 4));
}

TEST_F(ClientTest, AStreamKeepsABoundPlanUntilItsReply) {
  const ResidentTensor w = client_.Upload(Weights()).value();
  Stream stream = client_.OpenStream().value();
  ASSERT_THAT(
      stream.Send(plan_.Bind(Bindings().Add("w", w)).value(), Bindings().Add("x", Rows({1, 1}))),
      IsOk());
  EXPECT_THAT(Y(stream.Receive()), ElementsAre(4, 6));
}

TEST_F(ClientTest, AStreamCanBeDestroyedWithCallsPending) {
  for (int calls = 0; calls < 5; ++calls) {
    Stream stream = client_.OpenStream().value();
    for (int i = 0; i < calls; ++i) ASSERT_THAT(stream.Send(plan_, Call(i)), IsOk());
  }
  EXPECT_THAT(Y(plan_.Execute(Call(1))), ElementsAre(1, 2));
}

TEST_F(ClientTest, AStreamFailsWhenItsServerDies) {
  Stream stream = client_.OpenStream().value();
  server_.reset();
  absl::Status status = stream.Send(plan_, Call(1));
  if (status.ok()) status = stream.Receive().status();
  EXPECT_EQ(status.code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(stream.Send(plan_, Call(1)).code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(stream.pending(), 0);
}

TEST_F(ClientTest, CallsToAHungServerTimeOut) {
  const absl::Duration timeout = absl::Seconds(1);
  const Client client = Connect({.connect_timeout = timeout, .call_timeout = timeout});
  Stream stream = client.OpenStream().value();
  server_->Freeze();
  ASSERT_THAT(stream.Send(plan_, Call(1)), IsOk());
  EXPECT_EQ(stream.Receive().status().code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_EQ(client.GetServerInfo().status().code(), absl::StatusCode::kDeadlineExceeded);
  server_.reset();
}

TEST_F(ClientTest, WithoutATimeoutAFrozenServerFailsCallsAndAHealthyOneKeepsThem) {
  const ServerProcess frozen;
  const Client client = Client::Connect(frozen.address()).value();
  const ResidentTensor w = client.Upload(Weights()).value();
  Stream doomed = client.OpenStream().value();
  Stream quiet = client_.OpenStream().value();
  ASSERT_THAT(quiet.Send(plan_, Call(1)), IsOk());
  ASSERT_THAT(quiet.Receive(), IsOk());

  frozen.Freeze();
  ASSERT_THAT(doomed.Send(plan_, Call(1)), IsOk());
  auto download = std::async(std::launch::async, [&] { return w.Download(); });
  EXPECT_EQ(doomed.Receive().status().code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(download.get().status().code(), absl::StatusCode::kUnavailable);

  ASSERT_THAT(quiet.Send(plan_, Call(2)), IsOk());
  EXPECT_THAT(Y(quiet.Receive()), ElementsAre(2, 4));
}

TEST_F(ClientTest, AnAllocationThatTimedOutIsReleased) {
  const Client client = Connect({.call_timeout = absl::Seconds(2), .lease_ttl = absl::Hours(1)});
  ASSERT_THAT(client.OpenStream(), IsOk());
  const int64_t bytes_before = Memory().resident_bytes();
  server_->Freeze();
  EXPECT_EQ(client.Upload(Weights()).status().code(), absl::StatusCode::kDeadlineExceeded);
  server_->Thaw();
  while (Memory().resident_bytes() == bytes_before) absl::SleepFor(absl::Milliseconds(10));
  while (Memory().resident_tensors() > 0) client.Allocate(DataType::kUint8, {1}).IgnoreError();
  EXPECT_EQ(Memory().leases(), 1);
}

// LeakSanitizer asks this. A forked child cannot free what its parent's threads held.
bool is_forked_child = false;
extern "C" int __lsan_is_turned_off() { return is_forked_child ? 1 : 0; }

TEST_F(ClientTest, AForkedChildGetsErrorsAndLeavesItsParentAlone) {
  std::optional<Client> client = Connect();
  std::optional<ResidentTensor> w = client->Upload(Weights()).value();
  std::optional<Stream> stream = client->OpenStream().value();
  ASSERT_THAT(stream->Send(plan_, Bindings().Add("x", Rows({1, 1})).Add("w", *w)), IsOk());

  const pid_t child = fork();
  if (child == 0) {
    is_forked_child = true;
    int unclear = 0;
    for (const absl::Status& status :
         {Client::Connect(address_).status(), client->Upload(Weights()).status(),
          client->OpenStream().status(), plan_.Execute(Call(1)).status(), w->Download().status(),
          w->Write(0, Weights().bytes), w->Release(), stream->Send(plan_, Call(1)),
          stream->Receive().status()}) {
      unclear += status.message().find("was forked") == std::string_view::npos ? 1 : 0;
    }
    stream.reset();
    w.reset();
    client.reset();
    std::exit(unclear);
  }
  int exit_status = -1;
  waitpid(child, &exit_status, 0);
  EXPECT_EQ(exit_status, 0);
  EXPECT_THAT(Y(stream->Receive()), ElementsAre(4, 6));
  EXPECT_EQ(w->Download().value(), Weights());
}

TEST(ClientDeathTest, AProgramThatExitsWithoutDestructorsLeavesNoTensor) {
  // The program is this one, started anew. It finds the server through its environment.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const char* inherited = std::getenv("EXITING_CLIENTS_SERVER");
  std::optional<ServerProcess> server;
  if (inherited == nullptr) setenv("EXITING_CLIENTS_SERVER", server.emplace().address().c_str(), 1);
  const Client client = Client::Connect(std::getenv("EXITING_CLIENTS_SERVER")).value();
  EXPECT_EXIT(std::exit(client.Upload(Weights()).ok() ? 0 : 1), testing::ExitedWithCode(0), "");
  unsetenv("EXITING_CLIENTS_SERVER");
  EXPECT_EQ(client.GetServerInfo().value().memory().resident_tensors(), 0);
}

// Draws from 64 rows of 1,000 equal logits.
Plan Sampler(const Client& client, std::optional<int64_t> seed) {
  GraphBuilder graph;
  graph.SetIoDataType(DataType::kFloat32).SetComputeDataType(DataType::kFloat32);
  OperationBuilder<Sample> sample;
  sample.Set(Sample::kLogits, graph.NewTensor("x").SetDims({64, 1000}).SetStrides({0, 0}))
      .Set(Sample::kTemperature, graph.NewTensor("temperature").SetValue(1.0F))
      .Set(Sample::kTokens, graph.NewTensor("y"));
  if (seed) sample.Set(Sample::kSeed, graph.NewTensor("seed").SetValue(*seed));
  return client.Compile(graph.Add(sample).Build().value()).value();
}

TEST_F(ClientTest, SamplingRepeatsItselfOnlyWithASeed) {
  const Bindings x = Bindings().Add(
      "x", HostTensor{DataType::kFloat32, {64, 1000}, absl::Cord(std::string(4, 0))});
  const Plan seeded = Sampler(client_, 42);
  EXPECT_EQ(Y(seeded.Execute(x)), Y(seeded.Execute(x)));
  const Plan unseeded = Sampler(client_, std::nullopt);
  EXPECT_NE(Y(unseeded.Execute(x)), Y(unseeded.Execute(x)));
}

TEST_F(ClientTest, DropoutWithoutASeedDropsOtherProbabilitiesInEachCall) {
  GraphBuilder graph;
  graph.SetIoDataType(DataType::kFloat32).SetComputeDataType(DataType::kFloat32);
  const auto x = graph.NewTensor("x").SetDims({1, 64, 1, 1});
  graph.Add(OperationBuilder<Attention>()
                .Set(Attention::kQ, x)
                .Set(Attention::kK, x)
                .Set(Attention::kV, x)
                .Set(Attention::kO, graph.NewTensor("y"))
                .Set(Attention::kDropout, 0.5)
                .Set(Attention::kTraining, true));
  const Plan plan = client_.Compile(graph.Build().value()).value();
  EXPECT_EQ(plan.compiled().inputs_size(), 1);
  const Bindings ones = Bindings().Add(
      "x", HostTensor::FromNumbers(DataType::kFloat32, {1, 64, 1, 1}, std::vector<double>(64, 1)));
  EXPECT_NE(Y(plan.Execute(ones)), Y(plan.Execute(ones)));
}

}  // namespace
}  // namespace kernelwire::client
