#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "graph/validate/fault.h"
#include "gtest/gtest.h"
#include "server/engine/engine.h"
#include "tests/support/fake_device.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {

// Takes the one answer to a call. A second one, or none, fails the test.
template <typename Result>
class Answer {
 public:
  ~Answer() { EXPECT_TRUE(arrived()); }

  Done<Result> done() {
    return [this](absl::StatusOr<Result> result) {
      ASSERT_FALSE(arrived()) << "answered twice";
      result_ = std::move(result);
      arrived_.Notify();
    };
  }
  bool arrived() const { return arrived_.HasBeenNotified(); }
  const absl::StatusOr<Result>& get() const {
    arrived_.WaitForNotification();
    return result_;
  }

 private:
  absl::StatusOr<Result> result_;
  absl::Notification arrived_;
};

using Executed = Answer<v1::ExecuteResponse>;

// "OK", the reason of the first fault, or else the code.
template <typename Result>
std::string Outcome(const absl::StatusOr<Result>& result) {
  const std::vector<Fault> faults = FaultsOf(result.status());
  return faults.empty() ? absl::StatusCodeToString(result.status().code())
                        : std::string(NameOf(faults.front().reason));
}

inline std::vector<double> Numbers(const Executed& answer) {
  const auto& numbers = answer.get().value().outputs(0).data().numbers();
  return {numbers.begin(), numbers.end()};
}

// An engine on a fake device, with a fake clock and one lease.
class EngineTest : public testing::Test {
 protected:
  EngineTest() {
    options_.pool = {.slots = 4, .max_memory_bytes = 1 << 20, .max_staging_bytes = 1 << 20};
    options_.clock = [this] { return now_.load(); };
  }

  void TearDown() override { WaitUntilIdle(); }

  void WaitUntilIdle() {
    while (engine_ != nullptr && !engine_->idle()) std::this_thread::yield();
  }

  // Starts it, with `options_`, on first use.
  Engine& engine() {
    if (engine_ == nullptr) {
      engine_ = *Engine::Create(device_, options_);
      lease_id_ = engine_->OpenLease({}, {})->lease_id();
    }
    return *engine_;
  }
  v1::GetServerInfoResponse Info() { return *engine().GetServerInfo({}, {}); }
  void AdvanceClock(std::chrono::milliseconds time) { now_ = now_.load() + time; }

  v1::AllocateRequest FloatsRequest(int64_t count) {
    engine();
    auto request = ParseText<v1::AllocateRequest>("data_type: DATA_TYPE_FLOAT32");
    request.set_lease_id(lease_id_);
    request.add_dims(count);
    return request;
  }

  // The id of a new resident tensor. The device must have no other work.
  std::string Zeros(int64_t count = 4) {
    Answer<v1::AllocateResponse> answer;
    engine().Allocate({}, FloatsRequest(count), answer.done());
    device_.Finish();
    WaitUntilIdle();  // Until then a worker may be the one that dispatches the test's next calls.
    return answer.get().value().tensor().tensor_id();
  }

  // y = (-1)^negations * x, over four floats. From five nodes on, a worker compiles it.
  static v1::Graph Negate(int negations = 1) {
    std::string text = "tensors { uid: 0 name: 'x' dims: 4 }";
    for (int i = 1; i <= negations; ++i) {
      absl::StrAppend(&text, "tensors { uid: ", i,
                      i < negations ? " is_virtual: true" : " name: 'y'",
                      " } nodes { pointwise { mode: POINTWISE_MODE_NEG inputs: ", i - 1,
                      " output: ", i, " } }");
    }
    return ParseGraphProto(text);
  }

  // Negates the resident tensor `from`, or else [1, 2, 3, 4], into `to`, or else into the reply.
  static v1::ExecuteRequest Call(const std::string& from = "", const std::string& to = "",
                                 int negations = 1) {
    const auto resident = [](const std::string& id) {
      return "resident { tensor_id: '" + id + "' }";
    };
    auto request = ParseText<v1::ExecuteRequest>(
        absl::StrCat("outputs_as_numbers: true bindings { name: 'x' ",
                     from.empty() ? "data { numbers: [1, 2, 3, 4] }" : resident(from), " }",
                     to.empty() ? "" : "bindings { name: 'y' " + resident(to) + " }"));
    *request.mutable_graph() = Negate(negations);
    return request;
  }

  FakeDevice device_;
  Engine::Options options_;
  std::string lease_id_;

 private:
  std::atomic<LeaseTable::Time> now_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace kernelwire
