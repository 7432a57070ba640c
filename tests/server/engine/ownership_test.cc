#include <chrono>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "gmock/gmock.h"
#include "server/engine/call_stream.h"
#include "server/engine/tensors/upload.h"
#include "tests/server/engine/engine_fixture.h"

namespace kernelwire {
namespace {

using std::chrono::milliseconds;
using ::testing::Contains;
using ::testing::ElementsAre;

TEST_F(EngineTest, AReleasedTensorKeepsItsMemoryUntilItsCallsFinish) {
  constexpr int64_t kFloats = 100'000;
  const std::string tensor = Zeros(kFloats);
  v1::ExecuteRequest call = Call(tensor);
  call.mutable_bindings(0)->mutable_resident()->add_dims(4);
  Executed reader;
  engine().Execute({}, call, reader.done());

  v1::ReleaseRequest release;
  release.add_tensor_ids(tensor);
  ASSERT_TRUE(engine().tensors().leases().Release({}, release).ok());
  EXPECT_EQ(Info().memory().resident_tensors(), 0);
  EXPECT_GT(Info().memory().used_bytes(), 4 * kFloats);
  device_.Finish();
  EXPECT_THAT(Numbers(reader), ElementsAre(0, 0, 0, 0));
  EXPECT_LT(Info().memory().used_bytes(), 4 * kFloats);
}

// A tensor of most of the memory, which has been released while a call still reads it.
class ReleasedTensorTest : public EngineTest {
 protected:
  static constexpr int64_t kFloats = 200'000;

  void ReleaseWhileInUse() {
    const std::string tensor = Zeros(kFloats);
    v1::ExecuteRequest call = Call(tensor);
    call.mutable_bindings(0)->mutable_resident()->add_dims(4);
    engine().Execute({}, call, reader_.done());
    v1::ReleaseRequest release;
    release.add_tensor_ids(tensor);
    ASSERT_TRUE(engine().tensors().leases().Release({}, release).ok());
  }

  void ExpectTheNextAllocationToWaitForIt() {
    ReleaseWhileInUse();
    Answer<v1::AllocateResponse> allocation;
    engine().Allocate({}, FloatsRequest(kFloats), allocation.done());
    ASSERT_FALSE(allocation.arrived());
    device_.Finish();
    device_.Finish();
    EXPECT_EQ(Outcome(allocation.get()), "OK");
  }

  Executed reader_;
};

TEST_F(ReleasedTensorTest, TheNextAllocationWaitsForItsMemory) {
  ExpectTheNextAllocationToWaitForIt();
}

TEST_F(ReleasedTensorTest, TheNextAllocationWaitsForItsQuota) {
  options_.limits.max_tenant_resident_bytes = 4 * kFloats;
  ExpectTheNextAllocationToWaitForIt();
}

TEST_F(ReleasedTensorTest, AnAllocationThatCanNeverFitDoesNotWait) {
  ReleaseWhileInUse();
  Answer<v1::AllocateResponse> allocation;
  engine().Allocate({}, FloatsRequest(10 * kFloats), allocation.done());
  EXPECT_EQ(Outcome(allocation.get()), "OUT_OF_MEMORY");
  device_.Finish();
}

TEST_F(ReleasedTensorTest, AWaitingAllocationEndsWhenItIsCancelled) {
  options_.limits.max_resident_bytes = 4 * kFloats;
  ReleaseWhileInUse();
  std::stop_source cancel;
  Answer<v1::AllocateResponse> allocation;
  engine().Allocate({.cancelled = cancel.get_token()}, FloatsRequest(kFloats), allocation.done());
  cancel.request_stop();
  engine().RunHousekeeping();
  EXPECT_EQ(Outcome(allocation.get()), "CANCELLED");
  device_.Finish();
}

TEST_F(EngineTest, ACancelledUploadIsReleasedBeforeItsChunksEnd) {
  std::stop_source cancel;
  Upload upload(engine().tensors(), {.cancelled = cancel.get_token()});
  v1::UploadRequest request;
  *request.mutable_create() = FloatsRequest(1);
  request.set_chunk("1234");
  absl::Notification appended;
  upload.Append(request, [&appended](const absl::Status& /*status*/) { appended.Notify(); });
  while (device_.running() == 0) std::this_thread::yield();
  cancel.request_stop();
  EXPECT_EQ(Info().memory().resident_tensors(), 0);
  device_.Finish();
  appended.WaitForNotification();
  EXPECT_EQ(Outcome(upload.Finish(absl::OkStatus())), "CANCELLED");
  EXPECT_EQ(Info().memory().resident_bytes(), 0);
}

TEST_F(EngineTest, ACallThatWaitsOnAStreamCountsAsInFlight) {
  const auto stream = std::make_shared<CallStream>(engine(), Caller());
  v1::ExecuteStreamRequest request;
  *request.mutable_call() = Call();
  request.set_depends_on_previous(true);
  Executed running, waiting, refused;
  stream->Submit(request, running.done());
  const int64_t before = Info().memory().inflight_bytes();
  stream->Submit(request, waiting.done());
  EXPECT_GT(Info().memory().inflight_bytes(), before);
  {
    const Quota::Share all = engine().admission().Hold("", options_.limits.max_inflight_bytes);
    stream->Submit(request, refused.done());
  }
  device_.Finish();
  device_.Finish();
  EXPECT_EQ(Outcome(waiting.get()), "OK");
  EXPECT_EQ(Outcome(refused.get()), "OVERLOADED");
  EXPECT_EQ(Info().memory().inflight_bytes(), 0);
}

TEST_F(EngineTest, ExactAllocationsEndWhereTheirTensorsDo) {
  options_.pool.exact_allocations = true;
  Zeros(3);
  Executed call;
  engine().Execute({}, Call(), call.done());
  while (device_.running() == 0) std::this_thread::yield();
  EXPECT_THAT(device_.allocations(), Contains(12)) << "the resident tensor";
  EXPECT_THAT(device_.allocations(), Contains(16).Times(2)) << "the input and the output";
  device_.Finish();
  EXPECT_THAT(Numbers(call), ElementsAre(-1, -2, -3, -4));
  EXPECT_THAT(device_.allocations(), Contains(16).Times(0));
}

TEST_F(EngineTest, RunningOutOfMemoryFailsOnlyThatCall) {
  Answer<v1::AllocateResponse> allocation;
  engine().Allocate({}, FloatsRequest(1 << 20), allocation.done());
  EXPECT_EQ(Outcome(allocation.get()), "OUT_OF_MEMORY");

  v1::ExecuteRequest wide = Call();
  wide.mutable_graph()->mutable_tensors(1)->add_dims(4);
  wide.mutable_graph()->mutable_tensors(1)->add_strides(1 << 20);
  Executed refused, small;
  engine().Execute({}, wide, refused.done());
  EXPECT_EQ(Outcome(refused.get()), "OUT_OF_MEMORY");
  EXPECT_FALSE(RunBegan(refused.get().status()));

  engine().Execute({}, Call(), small.done());
  device_.Finish();
  EXPECT_THAT(Numbers(small), ElementsAre(-1, -2, -3, -4));
}

TEST_F(EngineTest, AWaitForMemoryEndsWithItsCallerAndHoldsUpNoSmallCall) {
  constexpr int64_t kFloats = 75'000;  // Of the input and of the output: over half of the memory.
  v1::ExecuteRequest large = Call();
  large.set_outputs_as_numbers(false);
  large.mutable_graph()->mutable_tensors(0)->set_dims(0, kFloats);
  large.mutable_bindings(0)->mutable_data()->clear_numbers();
  large.mutable_bindings(0)->mutable_data()->set_raw(absl::Cord(std::string(4 * kFloats, '\0')));
  Executed running, waiting, small;
  engine().Execute({}, large, running.done());
  while (device_.running() == 0) std::this_thread::yield();

  std::stop_source cancel;
  Answer<v1::AllocateResponse> allocation;
  engine().Execute({.cancelled = cancel.get_token()}, large, waiting.done());
  engine().Allocate({.cancelled = cancel.get_token()}, FloatsRequest(2 * kFloats),
                    allocation.done());
  engine().Execute({}, Call(), small.done());
  device_.Finish(1);
  EXPECT_EQ(Outcome(small.get()), "OK");

  cancel.request_stop();
  engine().RunHousekeeping();
  EXPECT_EQ(Outcome(waiting.get()), "CANCELLED");
  EXPECT_EQ(Outcome(allocation.get()), "CANCELLED");
  device_.Finish();
  EXPECT_EQ(Outcome(running.get()), "OK");
}

TEST_F(EngineTest, ALeaseLastsItsTimeFromTheLastRenewal) {
  options_.limits.lease_ttl_ms = 1000;
  const std::string tensor = Zeros();
  v1::RenewLeaseRequest renew;
  renew.set_lease_id(lease_id_);

  AdvanceClock(milliseconds(999));
  ASSERT_TRUE(engine().tensors().leases().Renew({}, renew).ok());
  AdvanceClock(milliseconds(999));
  engine().tensors().leases().CloseExpired();
  EXPECT_EQ(Info().memory().resident_tensors(), 1);

  AdvanceClock(milliseconds(1));
  engine().tensors().leases().CloseExpired();
  EXPECT_EQ(Info().memory().resident_bytes(), 0);
  EXPECT_EQ(Outcome(engine().tensors().leases().Renew({}, renew)), "LEASE_NOT_FOUND");
  Executed reader;
  engine().Execute({}, Call(tensor), reader.done());
  EXPECT_EQ(Outcome(reader.get()), "RESIDENT_TENSOR_NOT_FOUND");
}

TEST_F(EngineTest, ALeaseThatExpiresDuringAnAllocationGetsNothing) {
  Answer<v1::AllocateResponse> allocation;
  engine().Allocate({}, FloatsRequest(4), allocation.done());
  AdvanceClock(milliseconds(options_.limits.lease_ttl_ms));
  device_.Finish();
  EXPECT_EQ(Outcome(allocation.get()), "LEASE_NOT_FOUND");
  EXPECT_EQ(Info().memory().resident_tensors(), 0);
}

TEST_F(EngineTest, AnAllocationThatIsCancelledWhileItRunsLeavesNothingInTheLease) {
  std::stop_source cancel;
  Answer<v1::AllocateResponse> allocation;
  engine().Allocate({.cancelled = cancel.get_token()}, FloatsRequest(4), allocation.done());
  while (device_.running() == 0) std::this_thread::yield();
  cancel.request_stop();
  device_.Finish();
  EXPECT_EQ(Outcome(allocation.get()), "CANCELLED");
  EXPECT_EQ(Info().memory().resident_tensors(), 0);
}

TEST_F(EngineTest, OneTenantsIdsAreUnknownToAnother) {
  const std::string tensor = Zeros();
  const Caller stranger{.tenant = "stranger"};
  v1::CompileRequest compile;
  *compile.mutable_graph() = Negate(2);
  Answer<v1::CompileResponse> compiled;
  engine().Compile({}, compile, compiled.done());

  v1::ExecuteRequest by_id = Call();
  by_id.set_graph_id(compiled.get().value().graph_id());
  Executed graph, resident;
  Answer<v1::AllocateResponse> lease;
  engine().Execute(stranger, by_id, graph.done());
  engine().Execute(stranger, Call(tensor), resident.done());
  engine().Allocate(stranger, FloatsRequest(4), lease.done());
  EXPECT_EQ(Outcome(graph.get()), "GRAPH_NOT_FOUND");
  EXPECT_EQ(Outcome(resident.get()), "RESIDENT_TENSOR_NOT_FOUND");
  EXPECT_EQ(Outcome(lease.get()), "LEASE_NOT_FOUND");
}

}  // namespace
}  // namespace kernelwire
