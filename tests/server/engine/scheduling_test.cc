#include <array>
#include <stop_token>
#include <string>
#include <thread>

#include "gmock/gmock.h"
#include "server/engine/call_stream.h"
#include "server/engine/tensors/download.h"
#include "server/engine/tensors/upload.h"
#include "tests/server/engine/engine_fixture.h"

namespace kernelwire {
namespace {

using ::testing::ElementsAre;

TEST_F(EngineTest, ReadersOverlapAndAWriterWaitsForAllOfThem) {
  const std::string tensor = Zeros();
  Executed first, second, writer, later;
  engine().Execute({}, Call(tensor), first.done());
  engine().Execute({}, Call(tensor), second.done());
  engine().Execute({}, Call("", tensor), writer.done());
  engine().Execute({}, Call(tensor), later.done());
  EXPECT_EQ(device_.running(), 2);
  EXPECT_EQ(Info().stream_pool().queued_calls(), 2);

  device_.Finish(1);
  EXPECT_EQ(device_.running(), 1) << "the writer must wait for the older reader too";
  device_.Finish();
  EXPECT_EQ(device_.running(), 1) << "the later reader must wait for the writer";
  device_.Finish();
  device_.Finish();
  EXPECT_THAT(Numbers(first), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(Numbers(later), ElementsAre(1, 2, 3, 4));
}

TEST_F(EngineTest, AnUnrelatedCallOvertakesOneThatWaits) {
  const std::string tensor = Zeros();
  Executed writer, reader, unrelated;
  engine().Execute({}, Call("", tensor), writer.done());
  engine().Execute({}, Call(tensor), reader.done());
  engine().Execute({}, Call(), unrelated.done());
  device_.Finish(1);
  EXPECT_TRUE(unrelated.arrived());
  EXPECT_FALSE(reader.arrived());
  device_.Finish();
  device_.Finish();
}

TEST_F(EngineTest, TensorsFixedToABoundPlanAreOrderedToo) {
  const std::string tensor = Zeros();
  v1::BindRequest bind;
  bind.set_lease_id(lease_id_);
  *bind.mutable_graph() = Negate();
  *bind.add_bindings() = Call("", tensor).bindings(1);
  Answer<v1::BindResponse> bound;
  engine().Bind({}, bind, bound.done());

  v1::ExecuteRequest write = Call();
  write.set_bound_plan_id(bound.get().value().bound_plan_id());
  Executed writer, reader;
  engine().Execute({}, write, writer.done());
  engine().Execute({}, Call(tensor), reader.done());
  EXPECT_EQ(device_.running(), 1);
  device_.Finish();
  device_.Finish();
  EXPECT_THAT(Numbers(reader), ElementsAre(1, 2, 3, 4));
}

TEST_F(EngineTest, UploadsToDisjointRegionsOverlapAndADownloadWaitsForBoth) {
  const std::string tensor = Zeros(2);
  std::array uploads = {Upload(engine().tensors(), {}), Upload(engine().tensors(), {})};
  for (const int half : {0, 1}) {
    v1::UploadRequest request;
    request.mutable_region()->set_tensor_id(tensor);
    request.mutable_region()->set_offset_bytes(4 * half);
    request.set_chunk(half == 0 ? "abcd" : "efgh");
    uploads[half].Append(request, [](const absl::Status& status) { EXPECT_TRUE(status.ok()); });
  }
  Download download(engine().tensors(), {});
  v1::DownloadRequest request;
  request.set_tensor_id(tensor);
  ASSERT_TRUE(download.Open(request).ok());
  Answer<v1::DownloadResponse> downloaded;
  download.Next(downloaded.done());

  EXPECT_EQ(device_.running(), 2);
  device_.Finish(1);
  device_.Finish();
  device_.Finish();
  EXPECT_EQ(downloaded.get().value().chunk(), "abcdefgh");
}

TEST_F(EngineTest, OverloadRefusesANewUploadButNotOneThatIsUnderWay) {
  const std::string tensor = Zeros();
  v1::UploadRequest first;
  first.mutable_region()->set_tensor_id(tensor);
  first.set_chunk("abcd");
  v1::UploadRequest second;
  second.set_chunk("efgh");
  std::vector<absl::StatusCode> codes;
  const auto note = [&codes](const absl::Status& status) { codes.push_back(status.code()); };

  Upload under_way(engine().tensors(), {});
  under_way.Append(first, note);
  device_.Finish();
  const Quota::Share all = engine().admission().Hold("", options_.limits.max_inflight_bytes);
  Upload late(engine().tensors(), {});
  late.Append(first, note);
  under_way.Append(second, note);
  ASSERT_EQ(device_.running(), 1);
  device_.Finish();
  using enum absl::StatusCode;
  EXPECT_EQ(codes, (std::vector{kOk, kResourceExhausted, kOk}));
}

TEST_F(EngineTest, ACancelledCallKeepsItsSlotUntilTheDeviceIsDoneAndAQueuedOneNeverRuns) {
  options_.pool.slots = 1;
  std::stop_source cancel;
  Executed running, queued, other;
  engine().Execute({.cancelled = cancel.get_token()}, Call(), running.done());
  engine().Execute({.cancelled = cancel.get_token()}, Call(), queued.done());
  engine().Execute({}, Call(), other.done());
  cancel.request_stop();
  EXPECT_FALSE(running.arrived());
  EXPECT_EQ(device_.running(), 1);

  device_.Finish();
  EXPECT_EQ(Outcome(queued.get()), "CANCELLED");
  device_.Finish();
  EXPECT_THAT(Numbers(other), ElementsAre(-1, -2, -3, -4));
  EXPECT_EQ(Info().stream_pool().busy_slots(), 0);
}

TEST_F(EngineTest, ATenantThatWastesARunLetsOthersGoFirst) {
  options_.pool.slots = 1;
  std::stop_source cancel;
  Executed wasted, next, others[3];
  engine().Execute({.tenant = "a", .cancelled = cancel.get_token()}, Call(), wasted.done());
  engine().Execute({.tenant = "a"}, Call(), next.done());
  for (Executed& other : others) engine().Execute({.tenant = "b"}, Call(), other.done());
  cancel.request_stop();

  for (int i = 0; i < 4; ++i) device_.Finish();
  EXPECT_FALSE(next.arrived());
  device_.Finish();
  EXPECT_EQ(Outcome(next.get()), "OK");
}

TEST_F(EngineTest, TheCallersThreadLaunchesAShortPlanButNotALongOne) {
  options_.plan.fuse = false;
  for (const int negations : {9, 301}) {
    Executed cold, warm;
    v1::ExecuteRequest call = Call("", "", negations);
    engine().Execute({}, call, cold.done());
    device_.Finish();
    WaitUntilIdle();

    call.set_graph_id(cold.get().value().graph_id());
    engine().Execute({}, call, warm.done());
    device_.Finish();
    EXPECT_THAT(Numbers(warm), ElementsAre(-1, -2, -3, -4));
    EXPECT_EQ(device_.last_starter() == std::this_thread::get_id(), negations == 9);
  }
}

TEST_F(EngineTest, AdmitsByCount) {
  options_.limits.max_inflight_calls = 1;
  Executed admitted, refused, retried;
  engine().Execute({}, Call(), [&](absl::StatusOr<v1::ExecuteResponse> result) {
    admitted.done()(std::move(result));
    engine().Execute({}, Call(), retried.done());
  });
  engine().Execute({}, Call(), refused.done());
  EXPECT_EQ(Outcome(refused.get()), "OVERLOADED");
  device_.Finish();
  device_.Finish();
  EXPECT_EQ(Outcome(retried.get()), "OK") << "the room is free by the time of the answer";
}

TEST_F(EngineTest, AdmitsByBytes) {
  options_.limits.max_inflight_bytes = static_cast<int64_t>(Call().ByteSizeLong()) + 40;
  Executed admitted, refused, too_large;
  engine().Execute({}, Call(), admitted.done());
  engine().Execute({}, Call(), refused.done());
  engine().Execute({}, Call("", "", 4), too_large.done());
  EXPECT_EQ(Outcome(refused.get()), "OVERLOADED");
  EXPECT_EQ(Outcome(too_large.get()), "LIMIT_EXCEEDED");
  device_.Finish();
}

TEST_F(EngineTest, DrainingFinishesAdmittedWorkAndRefusesNew) {
  Executed admitted, refused;
  engine().Execute({}, Call(), admitted.done());
  engine().Close();
  engine().Execute({}, Call(), refused.done());
  EXPECT_EQ(Outcome(refused.get()), "SHUTTING_DOWN");
  EXPECT_FALSE(engine().idle());
  device_.Finish();
  EXPECT_EQ(Outcome(admitted.get()), "OK");
  EXPECT_TRUE(engine().idle());
}

TEST_F(EngineTest, AFailedLaunchFailsOnlyItsCall) {
  Executed failed, next;
  engine().Execute({}, Call(), failed.done());
  device_.Finish(0, absl::InternalError("invalid configuration"));
  EXPECT_TRUE(RunBegan(failed.get().status()));
  engine().Execute({}, Call(), next.done());
  device_.Finish();
  EXPECT_EQ(Outcome(next.get()), "OK");
}

TEST_F(EngineTest, ALostDeviceFailsEveryCall) {
  options_.pool.slots = 1;
  Executed running, queued;
  engine().Execute({}, Call(), running.done());
  engine().Execute({}, Call(), queued.done());
  device_.Finish(0, absl::UnavailableError("illegal address"));
  EXPECT_EQ(Outcome(running.get()), "DEVICE_LOST");
  EXPECT_EQ(Outcome(queued.get()), "DEVICE_LOST");
  EXPECT_TRUE(RunBegan(running.get().status()));
  EXPECT_FALSE(RunBegan(queued.get().status()));
  EXPECT_FALSE(engine().health().ok());
}

class CallStreamTest : public EngineTest {
 protected:
  void Submit(v1::ExecuteRequest call, Executed& answer, bool depends_on_previous = false) {
    if (stream_ == nullptr) stream_ = std::make_shared<CallStream>(engine(), Caller{});
    v1::ExecuteStreamRequest request;
    *request.mutable_call() = std::move(call);
    request.set_depends_on_previous(depends_on_previous);
    stream_->Submit(std::move(request), answer.done());
  }

 private:
  std::shared_ptr<CallStream> stream_;
};

TEST_F(CallStreamTest, AnswersInOrderThoughCallsFinishOutOfIt) {
  Executed first, failed, last;
  Submit(Call(), first);
  Submit({}, failed);
  Submit(Call(), last);
  device_.Finish(1);
  EXPECT_FALSE(failed.arrived());
  EXPECT_FALSE(last.arrived());
  device_.Finish();
  EXPECT_EQ(Outcome(failed.get()), "ATTRIBUTE_NOT_SET");
  EXPECT_EQ(Outcome(last.get()), "OK");
}

TEST_F(CallStreamTest, ACallDoesNotOvertakeOneThatNeedsACompile) {
  const std::string tensor = Zeros();
  Executed writer, reader;
  Submit(Call("", tensor, 201), writer);
  Submit(Call(tensor), reader);
  device_.Finish();
  device_.Finish();
  EXPECT_THAT(Numbers(reader), ElementsAre(1, 2, 3, 4));
}

TEST_F(CallStreamTest, AFailureOnTheDeviceStopsTheChainThatDependsOnIt) {
  Executed failed, second, third, independent, dependent;
  Submit(Call(), failed);
  Submit(Call(), second, /*depends_on_previous=*/true);
  Submit(Call(), third, /*depends_on_previous=*/true);
  Submit(Call(), independent);
  Submit(Call(), dependent, /*depends_on_previous=*/true);
  EXPECT_EQ(device_.running(), 1);
  device_.Finish(0, absl::InternalError("invalid configuration"));
  device_.Finish();
  device_.Finish();
  EXPECT_EQ(Outcome(second.get()), "PREVIOUS_CALL_FAILED");
  EXPECT_EQ(Outcome(third.get()), "PREVIOUS_CALL_FAILED");
  EXPECT_EQ(Outcome(dependent.get()), "OK");
}

TEST_F(CallStreamTest, KeepsAPlanThatTheServerHasForgotten) {
  options_.limits.max_graphs = options_.limits.plan_cache_entries = 1;
  Executed compiled, evicting, forgotten, pinned;
  Submit(Call(), compiled);
  engine().Execute({}, Call("", "", 2), evicting.done());
  device_.Finish();
  device_.Finish();

  v1::ExecuteRequest by_id = Call();
  by_id.set_graph_id(compiled.get().value().graph_id());
  engine().Execute({}, by_id, forgotten.done());
  EXPECT_EQ(Outcome(forgotten.get()), "GRAPH_NOT_FOUND");
  Submit(by_id, pinned);
  device_.Finish();
  EXPECT_TRUE(pinned.get().value().cache_hit());
}

}  // namespace
}  // namespace kernelwire
