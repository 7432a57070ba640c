#include <cstdint>
#include <stop_token>
#include <vector>

#include "client/cpp/kernelwire.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/cpp/server_process.h"
#include "tests/support/parse_graph.h"

namespace kernelwire::client {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;

// Reads one token a step, and gives the row of `scores` that the token picks.
constexpr char kStepGraph[] = R"(
  tensors { uid: 1 name: "tokens" dims: 1 data_type: DATA_TYPE_INT32 }
  tensors { uid: 2 name: "positions" dims: 1 data_type: DATA_TYPE_INT32 }
  tensors { uid: 3 name: "page_table" dims: [1, 1024] data_type: DATA_TYPE_INT32 }
  tensors { uid: 4 name: "pool" dims: [2048, 1024, 1, 1] dim_names: ["pool_pages", "", "", ""] }
  tensors { uid: 5 name: "row" dims: [1, 1, 1, 1] }
  tensors { uid: 6 name: "appended" is_virtual: true }
  tensors { uid: 7 name: "scores" dims: [3, 3] }
  tensors { uid: 8 name: "logits" }
  nodes { cache_append { cache: 4 values: 5 positions: 2 page_table: 3 output: 6 } }
  nodes { gather { data: 7 indices: 1 output: 8 } })";
constexpr char kRoles[] = R"(
  tokens: 1 positions: 2 page_table: 3 pools: 4 logits: 8
  max_length: 1048576 cache_tokens: 1048576 max_batch: 1 max_tokens: 1)";

// Its model counts 0, 1, 2, 0, ..., and for far longer than any test waits.
class LanguageModelTest : public testing::Test {
 protected:
  const ServerProcess server_;
  const Client client_ = Client::Connect(server_.address()).value();
  const ResidentTensor row_ = client_.Allocate(DataType::kFloat32, {1, 1, 1, 1}).value();
  const ResidentTensor scores_ =
      client_
          .Upload(HostTensor::FromNumbers(DataType::kFloat32, {3, 3}, {0, 9, 0, 0, 0, 9, 9, 0, 0}))
          .value();
  const LanguageModel model_ =
      client_
          .BindLanguageModel(ParseGraphProto(kStepGraph), ParseText<v1::Generation>(kRoles),
                             Bindings().Add("row", row_).Add("scores", scores_))
          .value();
  const v1::GenerateRequest endless_ = ParseText<v1::GenerateRequest>("prompt: [2, 0]");
};

TEST_F(LanguageModelTest, StreamsTheTokensAndReturnsThemAsOneMessage) {
  std::vector<int32_t> streamed;
  const auto collect = [&](const v1::GenerateResponse& message) {
    streamed.insert(streamed.end(), message.tokens().begin(), message.tokens().end());
    return true;
  };
  const auto request =
      ParseText<v1::GenerateRequest>("prompt: [2, 0] max_new_tokens: 4 logprobs: 0");
  const v1::GenerateResponse whole = model_.Generate(request, collect).value();
  EXPECT_EQ(model_.info().vocabulary(), 3);
  EXPECT_THAT(streamed, ElementsAre(1, 2, 0, 1));
  EXPECT_THAT(whole.tokens(), ElementsAreArray(streamed));
  EXPECT_EQ(whole.logprobs_size(), 4);
  EXPECT_EQ(whole.usage().new_tokens(), 4);
  EXPECT_EQ(whole.finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST_F(LanguageModelTest, TheCallbackCancelsAndIsNotCalledAgain) {
  int calls = 0;
  const auto cancel = [&](const v1::GenerateResponse& /*message*/) { return ++calls > 1; };
  const v1::GenerateResponse whole = model_.Generate(endless_, cancel).value();
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(whole.tokens(0), 1);
  EXPECT_EQ(whole.finish_reason(), v1::FINISH_REASON_UNSPECIFIED);
  const auto next = ParseText<v1::GenerateRequest>("prompt: 0 stop_tokens: 2");
  EXPECT_THAT(model_.Generate(next).value().tokens(), ElementsAre(1, 2));
}

TEST_F(LanguageModelTest, AStopTokenCancelsACallThatHasNoTokenYet) {
  std::stop_source stop;
  stop.request_stop();
  server_.Freeze();
  EXPECT_TRUE(model_.Generate(endless_, nullptr, stop.get_token()).value().tokens().empty());
  server_.Thaw();
}

TEST_F(LanguageModelTest, ARefusalNamesItsField) {
  const absl::Status status = model_.Generate(ParseText<v1::GenerateRequest>("prompt: 3")).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  ASSERT_EQ(FaultsOf(status).size(), 1);
  EXPECT_THAT(FaultsOf(status)[0].field, testing::StartsWith("prompt"));
  EXPECT_EQ(client_.GetLanguageModel("absent").status().code(), absl::StatusCode::kNotFound);
}

}  // namespace
}  // namespace kernelwire::client
