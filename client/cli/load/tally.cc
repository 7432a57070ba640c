#include "client/cli/load/tally.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace kernelwire::cli::load {
namespace {

// A bucket is a number of nanoseconds cut to a float with this many bits after its leading one.
constexpr int kFractionBits = 7;

size_t BucketOf(uint64_t nanoseconds) {
  const int shift = std::max(0, static_cast<int>(std::bit_width(nanoseconds)) - 1 - kFractionBits);
  return (size_t{1} << kFractionBits) * shift + (nanoseconds >> shift);
}

Seconds MiddleOf(size_t bucket) {
  const size_t shift = std::max<size_t>(bucket >> kFractionBits, 1) - 1;
  const auto leading_bits = static_cast<double>(bucket - (shift << kFractionBits));
  return Seconds(std::ldexp(leading_bits + 0.5, static_cast<int>(shift)) * 1e-9);
}

}  // namespace

void Histogram::Add(Clock::duration duration) {
  const size_t bucket = BucketOf(std::max<int64_t>(std::chrono::nanoseconds(duration).count(), 0));
  if (bucket >= buckets_.size()) buckets_.resize(bucket + 1);
  ++buckets_[bucket];
  ++count_;
  sum_ += duration;
  max_ = std::max<Seconds>(max_, duration);
}

void Histogram::Merge(const Histogram& other) {
  buckets_.resize(std::max(buckets_.size(), other.buckets_.size()));
  for (size_t i = 0; i < other.buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
  count_ += other.count_;
  sum_ += other.sum_;
  max_ = std::max(max_, other.max_);
}

Seconds Histogram::Quantile(double share) const {
  auto rank = static_cast<int64_t>(std::ceil(share * static_cast<double>(count_)));
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    rank -= buckets_[bucket];
    if (rank <= 0) return std::min(MiddleOf(bucket), max_);
  }
  return max_;
}

void Tally::AddFailures(std::string_view code, std::string_view message, int64_t count) {
  if (count == 0) return;
  auto found = failures.find(code);
  if (found == failures.end()) {
    found = failures.emplace(code, Failures{.first_message = std::string(message)}).first;
  }
  found->second.count += count;
}

void Tally::Merge(const Tally& other) {
  ok += other.ok;
  for (const auto& [code, each] : other.failures) AddFailures(code, each.first_message, each.count);
  checked += other.checked;
  latency.Merge(other.latency);
  send_lag.Merge(other.send_lag);
  first_token.Merge(other.first_token);
  per_token.Merge(other.per_token);
  prompt_tokens += other.prompt_tokens;
  cached_tokens += other.cached_tokens;
  sends += other.sends;
  good_answers += other.good_answers;
  output_tokens += other.output_tokens;
  between_tokens.Merge(other.between_tokens);
}

int64_t Tally::failed() const {
  int64_t count = 0;
  for (const auto& [code, each] : failures) count += each.count;
  return count;
}

int64_t Tally::failed_with(std::string_view code) const {
  const auto found = failures.find(code);
  return found == failures.end() ? 0 : found->second.count;
}

}  // namespace kernelwire::cli::load
