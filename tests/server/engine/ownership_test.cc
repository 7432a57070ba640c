#include <chrono>
#include <stop_token>
#include <string>
#include <thread>

#include "gmock/gmock.h"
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
  ASSERT_TRUE(engine().Release({}, release).ok());
  EXPECT_EQ(Info().memory().resident_tensors(), 0);
  EXPECT_GT(Info().memory().used_bytes(), 4 * kFloats);
  device_.Finish();
  EXPECT_THAT(Numbers(reader), ElementsAre(0, 0, 0, 0));
  EXPECT_LT(Info().memory().used_bytes(), 4 * kFloats);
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

TEST_F(EngineTest, ALeaseLastsItsTimeFromTheLastRenewal) {
  options_.limits.lease_ttl_ms = 1000;
  const std::string tensor = Zeros();
  v1::RenewLeaseRequest renew;
  renew.set_lease_id(lease_id_);

  AdvanceClock(milliseconds(999));
  ASSERT_TRUE(engine().RenewLease({}, renew).ok());
  AdvanceClock(milliseconds(999));
  engine().leases().CloseExpired();
  EXPECT_EQ(Info().memory().resident_tensors(), 1);

  AdvanceClock(milliseconds(1));
  engine().leases().CloseExpired();
  EXPECT_EQ(Info().memory().resident_bytes(), 0);
  EXPECT_EQ(Outcome(engine().RenewLease({}, renew)), "LEASE_NOT_FOUND");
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
