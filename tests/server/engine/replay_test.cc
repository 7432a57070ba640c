// The fake device's graphs keep the addresses that they were made with, as CUDA graphs do.

#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "tests/server/engine/engine_fixture.h"

namespace kernelwire {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

// Enough to see a call, capture it, and replay it.
constexpr int kRounds = 3;

class ReplayTest : public EngineTest {
 protected:
  ReplayTest() { device_.set_captures(FakeDevice::Captures::kSucceed); }

  // The call's first inline output, if it has one.
  std::vector<double> Run(const v1::ExecuteRequest& call) {
    Executed answer;
    engine().Execute({}, call, answer.done());
    device_.Finish();
    WaitUntilIdle();
    return answer.get().value().outputs().empty() ? std::vector<double>() : Numbers(answer);
  }
  void RunUntilReplayed(const v1::ExecuteRequest& call) {
    const int64_t hits = Replays().hits();
    for (int round = 0; round < kRounds; ++round) Run(call);
    ASSERT_GT(Replays().hits(), hits);
  }
  v1::GetServerInfoResponse::Replay Replays() { return Info().replay(); }

  // Negates four copies of `x`.
  static v1::ExecuteRequest CallWith(double x, const std::string& to = "", int negations = 1) {
    v1::ExecuteRequest call = Call("", to, negations);
    for (double& number : *call.mutable_bindings(0)->mutable_data()->mutable_numbers()) number = x;
    return call;
  }
  std::string Filled(double x) {
    std::string tensor = Zeros();
    Run(CallWith(-x, tensor));
    return tensor;
  }
  // A call that writes to `tensor` through a new bound plan.
  v1::ExecuteRequest BoundCallWith(double x, const std::string& tensor) {
    v1::BindRequest bind;
    bind.set_lease_id(lease_id_);
    *bind.mutable_graph() = Negate();
    *bind.add_bindings() = Call("", tensor).bindings(1);
    Answer<v1::BindResponse> bound;
    engine().Bind({}, bind, bound.done());
    v1::ExecuteRequest call = CallWith(x);
    call.set_bound_plan_id(bound.get().value().bound_plan_id());
    return call;
  }
  void Release(const std::string& tensor) {
    v1::ReleaseRequest release;
    release.add_tensor_ids(tensor);
    ASSERT_TRUE(engine().tensors().leases().Release({}, release).ok());
  }
};

TEST_F(ReplayTest, ACallIsCapturedWhenItRepeatsAndReplaysWithNewInputs) {
  for (const int x : {1, 2, 3, 4}) {
    EXPECT_THAT(Run(CallWith(x)), ElementsAre(-x, -x, -x, -x));
    EXPECT_EQ(Replays().captures(), x >= 2 ? 1 : 0);
  }
  EXPECT_EQ(Replays().hits(), 2);
  EXPECT_EQ(Replays().graphs(), 1);
}

TEST_F(ReplayTest, CallsThatRotateOverResidentTensorsEachGetTheirOwn) {
  const std::vector<std::string> tensors = {Filled(0), Filled(1), Filled(2)};
  for (int round = 0; round < kRounds; ++round) {
    for (const int i : {0, 1, 2}) EXPECT_THAT(Run(Call(tensors[i])), Each(-i));
  }
  EXPECT_EQ(Replays().hits(), 3);
}

TEST_F(ReplayTest, MemoryThatWasReleasedAndReallocatedIsLeftAlone) {
  for (const bool is_bound : {false, true}) {
    const auto write = [&](double x, const std::string& to) {
      return is_bound ? BoundCallWith(x, to) : CallWith(x, to);
    };
    const std::string released = Zeros();
    RunUntilReplayed(write(1, released));
    Release(released);

    const std::string heir = Zeros();  // The pool gives it the same address.
    const std::string target = Zeros();
    RunUntilReplayed(write(2, target));
    EXPECT_THAT(Run(Call(heir)), Each(0));
    EXPECT_THAT(Run(Call(target)), Each(2));
  }
}

TEST_F(ReplayTest, ScratchThatASlotHasOutgrownIsLeftAlone) {
  RunUntilReplayed(CallWith(1));
  Zeros();  // Keeps the scratch from growing in place.
  v1::ExecuteRequest wide = Call();
  wide.mutable_graph()->mutable_tensors(1)->add_dims(4);
  wide.mutable_graph()->mutable_tensors(1)->add_strides(1 << 10);
  Run(wide);

  const std::string heir = Zeros();
  RunUntilReplayed(CallWith(2));
  EXPECT_THAT(Run(CallWith(3)), Each(-3));
  EXPECT_THAT(Run(Call(heir)), Each(0));
}

TEST_F(ReplayTest, GraphsAreMadeAnewOnceMemoryWentBackToTheDevice) {
  constexpr int64_t kFloatsInAMebibyte = 1 << 18;
  options_.pool.max_memory_bytes = 66 << 20;
  RunUntilReplayed(CallWith(1));
  Release(Zeros(33 * kFloatsInAMebibyte));
  Zeros(34 * kFloatsInAMebibyte);  // Fits only in place of the last one's segment.

  EXPECT_THAT(Run(CallWith(2)), Each(-2));
  EXPECT_EQ(Replays().captures(), 2);
  EXPECT_EQ(Replays().graphs(), 1);
}

TEST_F(ReplayTest, APlanDoesNotPassForOneThatWasFreed) {
  options_.limits.max_graphs = options_.limits.plan_cache_entries = 1;
  for (const int negations : {1, 2, 3, 4, 1, 2}) {
    for (int round = 0; round < kRounds; ++round) {
      EXPECT_THAT(Run(CallWith(1, "", negations)), Each(negations % 2 == 0 ? 1 : -1));
    }
  }
}

TEST_F(ReplayTest, SizesOfOneBucketDoNotShareAGraph) {
  for (const int size : {4, 4, 4, 3, 3, 3, 4}) {
    v1::ExecuteRequest call = CallWith(size);
    call.mutable_graph()->mutable_tensors(0)->add_dim_names("n");
    call.mutable_bindings(0)->mutable_data()->add_dims(size);
    call.mutable_bindings(0)->mutable_data()->mutable_numbers()->Truncate(size);
    EXPECT_EQ(Run(call), std::vector<double>(size, -size));
  }
  EXPECT_EQ(Replays().captures(), 2);
}

TEST_F(ReplayTest, TheLeastRecentlyUsedGraphMakesRoom) {
  options_.pool.replay_cache_entries = 2;
  const std::vector<std::string> tensors = {Zeros(), Zeros(), Zeros()};
  for (const int i : {0, 1, 0, 2}) RunUntilReplayed(Call(tensors[i]));
  Run(Call(tensors[0]));
  EXPECT_EQ(Replays().captures(), 3);
  EXPECT_EQ(Replays().evictions(), 1);
  EXPECT_EQ(Replays().graphs(), 2);
}

TEST_F(ReplayTest, ANewGraphReplacesAnIdleOneThoughThereIsRoom) {
  options_.pool.clock = options_.clock;
  const v1::ExecuteRequest busy = Call(Zeros());
  RunUntilReplayed(busy);
  for (int i = 0; i < 2; ++i) {
    AdvanceClock(ReplayCache::kMaxIdle);
    Run(busy);
    RunUntilReplayed(Call(Zeros()));
  }
  EXPECT_EQ(Replays().captures(), 3);
  EXPECT_EQ(Replays().graphs(), 2);
}

TEST_F(ReplayTest, ACycleThatIsTooLongForTheCacheCapturesNothing) {
  options_.pool.replay_cache_entries = 2;
  const std::vector<std::string> tensors = {Zeros(), Zeros(), Zeros()};
  for (int i = 0; i < 12; ++i) Run(Call(tensors[i % 3]));
  EXPECT_EQ(Replays().captures(), 0);
}

TEST_F(ReplayTest, CallsThatCannotBeCapturedStillRun) {
  device_.set_captures(FakeDevice::Captures::kFail);
  for (const int x : {1, 2, 3}) EXPECT_THAT(Run(CallWith(x)), Each(-x));
  EXPECT_EQ(Replays().graphs(), 0);
}

TEST_F(ReplayTest, AWorkerCapturesALongPlanAndTheCallersThreadReplaysIt) {
  options_.plan.fuse = false;
  v1::CompileRequest compile;
  *compile.mutable_graph() = Negate(301);
  Answer<v1::CompileResponse> compiled;
  engine().Compile({}, compile, compiled.done());
  v1::ExecuteRequest call = CallWith(1);
  call.set_graph_id(compiled.get().value().graph_id());

  for (int round = 1; round <= kRounds; ++round) {
    EXPECT_THAT(Run(call), Each(-1));
    EXPECT_EQ(device_.last_starter() == std::this_thread::get_id(), round == kRounds);
  }
}

}  // namespace
}  // namespace kernelwire
