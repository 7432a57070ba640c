// One thread's calls take effect in its own order, however they travel.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status_matchers.h"
#include "client/cpp/kernelwire.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/cpp/server_process.h"

namespace kernelwire::client {
namespace {

using ::absl_testing::IsOk;

constexpr int kRounds = 50;

HostTensor Number(double value) { return HostTensor::FromNumbers(DataType::kInt64, {1}, {value}); }

// y = x + addend.
v1::Graph Add(int64_t addend) {
  GraphBuilder graph;
  graph.SetIoDataType(DataType::kInt64).SetComputeDataType(DataType::kInt64);
  graph.Add(OperationBuilder<Pointwise>()
                .Set(Pointwise::kMode, v1::POINTWISE_MODE_ADD)
                .Set(Pointwise::kInputs, {graph.NewTensor("x").SetDims({1}),
                                          graph.NewTensor("addend").SetValue(addend)})
                .Set(Pointwise::kOutput, graph.NewTensor("y")));
  return graph.Build().value();
}

class OrderTest : public testing::Test {
 protected:
  Bindings FromXToY() const { return Bindings().Add("x", x_).Add("y", y_); }
  Bindings ToY(int value) const { return Bindings().Add("x", Number(value)).Add("y", y_); }

  // It remembers one graph, besides those that streams keep.
  const ServerProcess server_{"127.0.0.1:0", {"--max_graphs=1"}};
  const Client client_ = Client::Connect(server_.address()).value();
  const Plan plus_one_ = client_.Compile(Add(1)).value();
  const ResidentTensor x_ = client_.Upload(Number(0)).value();
  const ResidentTensor y_ = client_.Upload(Number(0)).value();
  Stream stream_ = client_.OpenStream().value();
};

TEST_F(OrderTest, AReadSeesWhatAStreamWasToWrite) {
  const Plan bound = plus_one_.Bind(Bindings().Add("y", y_)).value();
  for (int i = 0; i < kRounds; ++i) {
    ASSERT_THAT(i % 2 == 0 ? stream_.Send(plus_one_, ToY(i))
                           : stream_.Send(bound, Bindings().Add("x", Number(i))),
                IsOk());
    ASSERT_EQ(y_.Download().value(), Number(i + 1));
  }
  EXPECT_EQ(stream_.pending(), kRounds);
}

TEST_F(OrderTest, AWriteWaitsForAStreamToReadTheOldValue) {
  for (int i = 0; i < kRounds; ++i) {
    ASSERT_THAT(stream_.Send(plus_one_, Bindings().Add("x", x_)), IsOk());
    ASSERT_THAT(x_.Write(0, Number(i + 1).bytes), IsOk());
    ASSERT_EQ(stream_.Receive().value().outputs.at("y"), Number(i + 1));
  }
}

TEST_F(OrderTest, UnaryCallsAndOtherClientsStreamsFollowAStream) {
  Stream other = Client::Connect(server_.address()).value().OpenStream().value();
  for (int i = 0; i < kRounds; ++i) {
    ASSERT_THAT(stream_.Send(plus_one_, ToY(i)), IsOk());
    ASSERT_THAT(other.Send(plus_one_, Bindings().Add("x", y_).Add("y", x_)), IsOk());
    ASSERT_EQ(plus_one_.Execute(Bindings().Add("x", x_)).value().outputs.at("y"), Number(i + 3));
  }
}

TEST_F(OrderTest, ATensorMayBeDroppedOnceItsCallIsSent) {
  for (int i = 0; i < kRounds; ++i) {
    {
      const ResidentTensor x = client_.Upload(Number(i)).value();
      ASSERT_THAT(stream_.Send(plus_one_, Bindings().Add("x", x)), IsOk());
    }
    ASSERT_EQ(stream_.Receive().value().outputs.at("y"), Number(i + 1));
  }
}

TEST_F(OrderTest, ADroppedStreamFinishesItsWrites) {
  for (int i = 0; i < kRounds; ++i) {
    ASSERT_THAT(client_.OpenStream().value().Send(plus_one_, ToY(i)), IsOk());
    ASSERT_EQ(y_.Download().value(), Number(i + 1));
  }
}

class ForgottenGraphTest : public OrderTest {
 protected:
  // Runs more graphs than a stream keeps, so that the first of them are forgotten.
  void SetUp() override {
    for (int addend = 0; addend < 40; ++addend) {
      plans_.push_back(client_.Compile(Add(addend)).value());
      ASSERT_THAT(stream_.Send(plans_.back(), Bindings().Add("x", Number(0))), IsOk());
      ASSERT_THAT(stream_.Receive(), IsOk());
    }
  }

  std::vector<Plan> plans_;
};

TEST_F(ForgottenGraphTest, PipelinedCallsGetTheirOwnAnswers) {
  for (const Plan& plan : plans_) ASSERT_THAT(stream_.Send(plan, Bindings().Add("x", x_)), IsOk());
  for (int addend = 0; addend < std::ssize(plans_); ++addend) {
    ASSERT_EQ(stream_.Receive().value().outputs.at("y"), Number(addend));
  }
}

TEST_F(ForgottenGraphTest, ACallRunsBeforeTheOneThatReadsItsOutput) {
  ASSERT_THAT(stream_.Send(plans_[3], FromXToY()), IsOk());
  ASSERT_THAT(stream_.Send(plans_[39], Bindings().Add("x", y_)), IsOk());
  EXPECT_THAT(stream_.Receive(), IsOk());
  EXPECT_EQ(stream_.Receive().value().outputs.at("y"), Number(42));
}

TEST_F(ForgottenGraphTest, ACallThatDependsOnItRuns) {
  const Bindings zero = Bindings().Add("x", Number(0));
  ASSERT_THAT(stream_.Send(plans_[3], zero), IsOk());
  ASSERT_THAT(stream_.Send(plans_[39], zero, {.depends_on_previous = true}), IsOk());
  EXPECT_EQ(stream_.Receive().value().outputs.at("y"), Number(3));
  EXPECT_EQ(stream_.Receive().value().outputs.at("y"), Number(39));
}

}  // namespace
}  // namespace kernelwire::client
