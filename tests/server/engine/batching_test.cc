// Who waits, and who shares a launch. The fake device runs a launch only when a test says so.

#include <deque>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/engine/models/model.h"
#include "tests/server/engine/engine_fixture.h"

namespace kernelwire {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// y = gain * table[tokens], where table[i] is 10 * i. Nothing reads the lengths.
constexpr std::string_view kModel = R"(
  graph {
    io_data_type: DATA_TYPE_FLOAT32 intermediate_data_type: DATA_TYPE_FLOAT32
    compute_data_type: DATA_TYPE_FLOAT32 batch_dim_name: "batch"
    tensors { uid: 0 name: "table" dims: 8 }
    tensors { uid: 1 name: "tokens" data_type: DATA_TYPE_INT32
              dims: [8, 2000] dim_names: ["batch", "seq"] }
    tensors { uid: 2 name: "lengths" data_type: DATA_TYPE_INT32 dims: 8 dim_names: "batch" }
    tensors { uid: 3 name: "gain" is_runtime_value: true value { float32: 1 } }
    tensors { uid: 4 is_virtual: true }
    tensors { uid: 5 name: "y" }
    nodes { gather { data: 0 indices: 1 output: 4 } }
    nodes { pointwise { mode: POINTWISE_MODE_MUL inputs: [4, 3] output: 5 } }
  }
  weights { uid: 0 dims: 8 entry: "table" }
  padding { dim_names: "seq" length_inputs { key: "lengths" value: "seq" } })";

class BatchingTest : public EngineTest {
 protected:
  BatchingTest() { options_.models.max_batch_launches = 1; }

  void Load() {
    ModelLoader& loader = engine().loader();
    const std::jthread device([this] {
      device_.Finish();  // The weight.
      device_.Finish();  // The warm-up.
    });
    const HostTensor table =
        HostTensor::FromNumbers(DataType::kFloat32, {8}, {0, 10, 20, 30, 40, 50, 60, 70});
    const StoredTensor entry{table.type, table.dims, FileRange::InMemory(table.bytes)};
    const auto model = loader.Load("m", {ParseText<v1::SavedModel>(kModel), {{"table", entry}}});
    ABSL_ASSERT_OK(model);
    engine().models().Add(*model);
  }

  static v1::ExecuteRequest Sentence(const std::vector<double>& tokens, double length = 1) {
    auto request = ParseText<v1::ExecuteRequest>("model: 'm' return_timings: true");
    const auto bind = [&request](std::string_view name, const HostTensor& tensor) {
      v1::Binding& binding = *request.add_bindings();
      binding.set_name(name);
      binding.mutable_data()->mutable_dims()->Assign(tensor.dims.begin(), tensor.dims.end());
      binding.mutable_data()->set_raw(tensor.bytes);
    };
    bind("tokens", HostTensor::FromNumbers(DataType::kInt32, {1, std::ssize(tokens)}, tokens));
    bind("lengths", HostTensor::FromNumbers(DataType::kInt32, {1}, {length}));
    return request;
  }

  // Returns once the call is on the device, waits in the batcher, or has failed.
  const Executed& Send(v1::ExecuteRequest request, const Caller& caller = {}) {
    Executed& answer = answers_.emplace_back();
    const size_t before = Underway();
    engine().Execute(caller, std::move(request), answer.done());
    while (Underway() == before && !answer.arrived()) std::this_thread::yield();
    return answer;
  }

  // Runs launches until every call has its answer. Gives each one's batched_calls, or 0.
  std::vector<int> FinishAll() {
    while (!engine().idle()) device_.running() > 0 ? device_.Finish() : std::this_thread::yield();
    std::vector<int> sizes;
    for (const Executed& answer : answers_) {
      sizes.push_back(answer.get().ok() ? answer.get()->timings().batched_calls() : 0);
    }
    return sizes;
  }

  static std::vector<double> Values(const Executed& answer) {
    const absl::Cord& raw = answer.get().value().outputs(0).data().raw();
    return HostTensor{.type = DataType::kFloat32, .bytes = raw}.ToNumbers();
  }

  size_t Underway() { return device_.running() + Info().stream_pool().queued_calls(); }

  std::deque<Executed> answers_;
};

TEST_F(BatchingTest, ALoneCallStartsAtOnceAndThoseBehindItShareOneLaunch) {
  Load();
  const Executed& lone = Send(Sentence({1}));
  EXPECT_EQ(device_.running(), 1);
  const Executed& long_one = Send(Sentence({2, 3, 4}));
  const Executed& short_one = Send(Sentence({5}));
  for (int i = 0; i < 3; ++i) Send(Sentence({6, 7}));
  EXPECT_EQ(device_.running(), 1);
  EXPECT_EQ(Info().stream_pool().queued_calls(), 5);

  EXPECT_THAT(FinishAll(), ElementsAre(1, 5, 5, 5, 5, 5));
  EXPECT_THAT(Values(lone), ElementsAre(10));
  EXPECT_THAT(Values(long_one), ElementsAre(20, 30, 40));
  EXPECT_THAT(Values(short_one), ElementsAre(50));
  EXPECT_THAT(short_one.get()->outputs(0).data().dims(), ElementsAre(1, 1));
  const Model::Statistics statistics = engine().models().Find("m").value()->statistics();
  EXPECT_EQ(statistics.launches, 2);
  EXPECT_EQ(statistics.rows, 6);
}

TEST_F(BatchingTest, TheQueueMetricCountsTheWaitOfEveryMember) {
  Load();
  const auto waits = [&] {
    Histogram::Totals totals;
    engine().executor().call_times().queue.AddTo(totals);
    return totals.sum_ns;
  };
  const uint64_t before = waits();
  for (int i = 0; i < 5; ++i) Send(Sentence({1}));
  EXPECT_THAT(FinishAll(), ElementsAre(1, 4, 4, 4, 4));
  EXPECT_EQ(waits() - before, engine().models().Find("m").value()->statistics().queue_time.count());
}

TEST_F(BatchingTest, NoCallWaitsWhileALaunchIsFree) {
  options_.models.max_batch_launches = 2;
  Load();
  for (int i = 0; i < 4; ++i) Send(Sentence({1}));
  EXPECT_EQ(device_.running(), 2);
  EXPECT_THAT(FinishAll(), ElementsAre(1, 1, 2, 2));
}

TEST_F(BatchingTest, ABatchEndsAtTheDimensionsMaximum) {
  Load();
  for (int i = 0; i < 11; ++i) Send(Sentence({1}));
  EXPECT_THAT(FinishAll(), ElementsAre(1, 8, 8, 8, 8, 8, 8, 8, 8, 2, 2));
}

TEST_F(BatchingTest, LengthsMixOnlyWhileThePaddingCostsLessThanALaunch) {
  Load();
  for (const int length : {1, 300, 2, 500, 40, 3, 2000}) {
    Send(Sentence(std::vector<double>(length, 1)));
  }
  EXPECT_THAT(FinishAll(), ElementsAre(1, 2, 3, 2, 3, 3, 1));
}

TEST_F(BatchingTest, OnlyCallsOfOneTenantWithTheSameScalarsShareALaunch) {
  Load();
  v1::ExecuteRequest doubled = Sentence({3});
  *doubled.add_bindings() = ParseText<v1::Binding>("name: 'gain' scalar { float32: 2 }");
  Send(Sentence({1}));
  const Executed& plain = Send(Sentence({3}));
  const Executed& scaled = Send(doubled);
  Send(Sentence({3}), {.tenant = "other"});
  EXPECT_EQ(device_.running(), 2);
  Send(Sentence({3}), {.tenant = "other"});
  Send(doubled);
  EXPECT_THAT(FinishAll(), ElementsAre(1, 1, 2, 1, 1, 2));
  EXPECT_THAT(Values(plain), ElementsAre(30));
  EXPECT_THAT(Values(scaled), ElementsAre(60));
}

TEST_F(BatchingTest, TheSearchForMatesDoesNotGoThroughALongQueue) {
  Load();
  v1::ExecuteRequest doubled = Sentence({3});
  *doubled.add_bindings() = ParseText<v1::Binding>("name: 'gain' scalar { float32: 2 }");
  Send(Sentence({1}));
  Send(doubled);
  for (int i = 0; i < 300; ++i) Send(Sentence({1}));
  Send(doubled);
  const std::vector<int> sizes = FinishAll();
  EXPECT_THAT((std::vector{sizes[1], sizes[2], sizes.back()}), ElementsAre(1, 8, 1));
}

TEST_F(BatchingTest, BadCallsFailAloneAndEachWithItsOwnError) {
  Load();
  Send(Sentence({1}));
  const Executed& good = Send(Sentence({2, 3}));
  const Executed& bad_token = Send(Sentence({111}));
  const Executed& other_bad_token = Send(Sentence({1, 222}));
  const Executed& too_long = Send(Sentence(std::vector<double>(2001, 1)));
  EXPECT_EQ(Outcome(too_long.get()), "SHAPE_MISMATCH");
  for (int i = 0; i < 3; ++i) Send(Sentence({4}));

  EXPECT_THAT(FinishAll(), ElementsAre(1, 1, 0, 0, 0, 3, 3, 3));
  EXPECT_THAT(Values(good), ElementsAre(20, 30));
  EXPECT_THAT(bad_token.get().status().message(), HasSubstr("index 111 "));
  EXPECT_THAT(other_bad_token.get().status().message(), HasSubstr("index 222 "));
}

TEST_F(BatchingTest, ALengthThatPaddingWouldHideRunsAlone) {
  Load();
  Send(Sentence({1}));
  Send(Sentence({1, 2}, /*length=*/2));
  Send(Sentence({1, 2}, /*length=*/3));
  Send(Sentence({1, 2, 3}, /*length=*/3));
  EXPECT_THAT(FinishAll(), ElementsAre(1, 2, 1, 2));
}

TEST_F(BatchingTest, ACancelledCallNeverRunsAndItsMatesDo) {
  Load();
  std::stop_source early;
  std::stop_source late;
  Send(Sentence({1}));
  const Executed& dropped = Send(Sentence({999}), {.cancelled = early.get_token()});
  const Executed& skipped = Send(Sentence({999}), {.cancelled = late.get_token()});
  Send(Sentence({2}));
  Send(Sentence({3}));
  early.request_stop();
  engine().RunHousekeeping();
  EXPECT_EQ(Outcome(dropped.get()), "CANCELLED");
  late.request_stop();
  EXPECT_THAT(FinishAll(), ElementsAre(1, 0, 0, 2, 2));
  EXPECT_EQ(Outcome(skipped.get()), "CANCELLED");
}

TEST_F(BatchingTest, ABatchBeyondALimitIsSplitWhileItsCallsAreWithinIt) {
  options_.limits.max_message_bytes = 400;  // Holds four rows of 24, and not eight.
  Load();
  for (int i = 0; i < 9; ++i) Send(Sentence(std::vector<double>(24, 1)));
  EXPECT_THAT(FinishAll(), ElementsAre(1, 4, 4, 4, 4, 4, 4, 4, 4));
}

TEST_F(BatchingTest, WaitingCallsCountAsAdmittedAndOutlastADrain) {
  options_.limits.max_inflight_calls = 3;
  options_.limits.tenant_share_percent = 100;
  Load();
  for (int i = 0; i < 3; ++i) Send(Sentence({1}));
  EXPECT_EQ(Outcome(Send(Sentence({1})).get()), "OVERLOADED");
  engine().Close();
  EXPECT_THAT(FinishAll(), ElementsAre(1, 2, 2, 0));
}

TEST_F(BatchingTest, ALostDeviceAnswersEveryWaitingCall) {
  Load();
  for (int i = 0; i < 20; ++i) Send(Sentence({1}));
  device_.Finish(0, absl::UnavailableError("gone"));
  FinishAll();
  for (const Executed& answer : answers_) EXPECT_EQ(Outcome(answer.get()), "DEVICE_LOST");
}

}  // namespace
}  // namespace kernelwire
