#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kernelwire::cli::load {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Holds any number of durations in a few kilobytes. Its quantiles are off by less than 0.4%.
class Histogram {
 public:
  void Add(Clock::duration duration);
  void Merge(const Histogram& other);

  bool empty() const { return count_ == 0; }
  // Each is 0 while it is empty.
  Seconds Quantile(double share) const;
  Seconds mean() const { return empty() ? Seconds() : sum_ / count_; }
  Seconds max() const { return max_; }

 private:
  std::vector<int64_t> buckets_;
  int64_t count_ = 0;
  Seconds sum_{};
  Seconds max_{};
};

// How a call can fail, besides the gRPC status codes.
inline constexpr std::string_view kWrongAnswer = "WRONG_ANSWER";
inline constexpr std::string_view kNotSent = "NOT_SENT";
inline constexpr std::string_view kInterrupted = "INTERRUPTED";

// What became of the calls of one step.
struct Tally {
  struct Failures {
    int64_t count = 0;
    std::string first_message;
  };

  void AddFailures(std::string_view code, std::string_view message, int64_t count = 1);
  void Merge(const Tally& other);

  int64_t calls() const { return ok + failed(); }
  int64_t failed() const;
  int64_t failed_with(std::string_view code) const;

  // Of the calls that were planned for the measured time, whenever they ended. Checks, and so
  // wrong answers, count during the warm-up too.
  int64_t ok = 0;
  std::map<std::string, Failures, std::less<>> failures;  // By code.
  int64_t checked = 0;
  Histogram latency;      // From the planned time to a good answer.
  Histogram send_lag;     // From the planned time until it was handed to gRPC.
  Histogram first_token;  // From the planned time.
  Histogram per_token;    // Each call's mean time for a token after its first.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;

  // Of what happened during the measured time, whenever it was planned.
  int64_t sends = 0;
  int64_t good_answers = 0;
  int64_t output_tokens = 0;
  Histogram between_tokens;  // Between a call's messages, each of which has a token or more.
};

}  // namespace kernelwire::cli::load
