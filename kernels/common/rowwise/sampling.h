#pragma once

// Draws a token from each row of logits, without sorting them, and reads the row from memory once
// for everything: log-probabilities, adjustments, cut-offs and the draw. The thread group is that
// of striped_row.h and shortlist.h.
//
// Top-k and min-p decide beforehand who may race: see race.h. Top-p is rejection sampling. The
// tokens above a drawn one race again, which also adds up their mass. If that leaves the drawn
// token inside the nucleus it stands, and otherwise the new winner takes its place. Each race about
// halves the mass. Where that would take long, a histogram first drops most tokens outside.

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/data_fault.h"
#include "kernels/common/rowwise/race.h"
#include "kernels/common/rowwise/rows.h"
#include "kernels/common/rowwise/shortlist.h"
#include "kernels/common/rowwise/striped_row.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {

// An optional input with one number, or with one for each row or entry in order.
class Setting {
 public:
  Setting() = default;
  // Of a tensor that is contiguous, or has only strides of 0.
  explicit Setting(const TensorRef& tensor)
      : data_(tensor.data),
        type_(tensor.type),
        stride_(tensor.strides[0] != 0),
        stride_bytes_(stride_ * BitsOf(type_) / 8) {}

  // A GPU would otherwise wait for each setting in turn.
  KW_HOST_DEVICE void Prefetch([[maybe_unused]] int64_t index) const {
#ifdef __CUDA_ARCH__
    const char* address = static_cast<const char*>(data_) + index * stride_bytes_;
    if (type_ != DataType::kUnset) asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
#endif
  }

  KW_HOST_DEVICE float Real(int64_t index, float unset) const {
    if (type_ == DataType::kFloat32) return static_cast<const float*>(data_)[index * stride_];
    return type_ == DataType::kUnset ? unset : LoadAnyElement<float>(data_, type_, index * stride_);
  }

  // Of int32 or int64. Unset, it is 0.
  KW_HOST_DEVICE int64_t Integer(int64_t index) const {
    return type_ == DataType::kUnset ? 0 : LoadIndex(data_, type_, index * stride_);
  }

 private:
  const void* data_ = nullptr;
  DataType type_ = DataType::kUnset;
  uint8_t stride_ = 0;
  uint8_t stride_bytes_ = 0;
};

// A contiguous output of int32 or int64.
struct TokenOutput {
  KW_HOST_DEVICE void Write(int64_t index, uint32_t token) const {
    if (type == DataType::kInt32) return StoreCode(data, DataType::kInt32, index, token);
    StoreCode(data, DataType::kInt64, index, token);
  }

  void* data = nullptr;
  DataType type = DataType::kUnset;
};

// Each row of logits suits a LogitRow, and is not empty. The fields are those of v1::Sample.
struct SampleRows {
  struct Entries {
    int64_t count = 0;
    Setting offsets;
    Setting tokens;
    Setting bias;
    Setting factor;
    Setting penalty;
    // Aligned workspace for each row's logits, in whole fragments. Few of them are touched.
    float* copies = nullptr;
  };

  int64_t tasks() const { return RowCount(logits); }
  int64_t length() const { return logits.dim(-1); }

  template <typename Group>
  KW_HOST_DEVICE void Run(Group& group, int64_t row) const {
    [&](const auto&... each) { (each.Prefetch(row), ...); }(temperature, top_k, top_p, min_p, seed,
                                                            offset, entries.offsets);
    StripedRow<Group> striped(group, LogitRow(RowOf(logits, row)));
    const Settings settings = SettingsOf(row, striped.length());
    const Range range = EntriesOf(row, striped.length());

    const bool has_logprobs = logprobs != nullptr || top_count > 0;
    if (has_logprobs || range.count == 0) striped.FindBest();
    const LogSoftmax log_softmax = has_logprobs ? LogSoftmaxOf(striped) : LogSoftmax();
    if (top_count > 0) ReportTop(striped, log_softmax, row);
    if (range.count > 0) {
      Adjust(striped, range, row);
      striped.FindBest();
    }
    const Token token = Draw(striped, settings);

    if (group.rank() != 0 || group.stopped()) return;
    tokens.Write(row, token.index);
    if (scores != nullptr) scores[row] = token.value;
    if (logprobs != nullptr) logprobs[row] = log_softmax(striped.unedited().At(token.index));
  }

  TensorRef logits;
  Setting temperature;
  Setting top_k;
  Setting top_p;
  Setting min_p;
  Setting seed;
  Setting offset;
  // Rows that share a seed draw independently. A row with its own seed draws the same token
  // wherever it is in the batch.
  bool shares_seed = true;
  Entries entries;
  FaultSink faults;
  // The outputs are contiguous.
  TokenOutput tokens;
  float* scores = nullptr;
  float* logprobs = nullptr;
  int top_count = 0;
  TokenOutput top_tokens;
  float* top_logprobs = nullptr;

 private:
  // A token whose log weight is this far below the best one's is never drawn.
  static constexpr float kHopeless = 26;
  // With a smaller top-p, a row that outweighs its best token by more would need several long
  // races.
  static constexpr float kSmallNucleus = 0.7F;
  static constexpr float kFlatWeight = 64;

  struct Settings {
    float temperature;
    uint32_t top_k;  // 0 keeps all.
    float top_p;
    float min_p;
    Dice dice;
  };

  struct Range {
    int64_t first = 0;
    int64_t count = 0;
  };

  struct LogSoftmax {
    KW_HOST_DEVICE float operator()(float logit) const { return (logit - largest) - log_sum; }

    float largest = 0;
    float log_sum = std::numeric_limits<float>::quiet_NaN();
  };

  // After a fault they take the likeliest token.
  KW_HOST_DEVICE Settings SettingsOf(int64_t row, uint32_t length) const {
    const int64_t k = top_k.Integer(row);
    Settings own = {.temperature = temperature.Real(row, 0),
                    .top_k = k < length ? static_cast<uint32_t>(k) : 0,
                    .top_p = top_p.Real(row, 1),
                    .min_p = min_p.Real(row, 0),
                    .dice = Dice(seed.Integer(row), offset.Integer(row), shares_seed ? row : 0)};
    const bool is_valid = own.temperature >= 0 && std::isfinite(own.temperature) && k >= 0 &&
                          own.top_p >= 0 && own.top_p <= 1 && own.min_p >= 0 && own.min_p <= 1;
    if (!is_valid) {
      faults.Check(IndexKind::kSampling, row, 0, -1);
      own.temperature = 0;
    }
    return own;
  }

  // They name no token twice, which also bounds how long they take.
  KW_HOST_DEVICE Range EntriesOf(int64_t row, uint32_t length) const {
    if (entries.copies == nullptr) return {};
    const int64_t first = entries.offsets.Integer(row);
    const int64_t end = entries.offsets.Integer(row + 1);
    const bool is_valid =
        faults.Check(IndexKind::kOffset, first, 0, entries.count) &&
        faults.Check(IndexKind::kOffset, end, first, Min(entries.count, first + length));
    return is_valid ? Range{first, end - first} : Range{};
  }

  template <typename Group>
  KW_HOST_DEVICE static LogSoftmax LogSoftmaxOf(const StripedRow<Group>& striped) {
    const float largest = striped.best().value;
    if (!std::isfinite(largest)) return {};
    const MassScale scale(striped.length());
    Tally own;
    striped.ForEachFragment([&](uint32_t, Fragment<float> terms) {
      ForEachIndex([&](int i) { terms[i] = QuickExp(terms[i] - largest); });
      own.mass += scale.MassOf(SumOf(terms));
    });
    return {largest, std::log(scale.WeightOf(striped.group().Combine(own).mass))};
  }

  template <typename Group>
  KW_HOST_DEVICE void ReportTop(const StripedRow<Group>& striped, const LogSoftmax& log_softmax,
                                int64_t row) const {
    const Group& group = striped.group();
    Shortlist shortlist(striped);
    shortlist.KeepBest(top_count);
    for (int place = group.rank(); place < top_count && !group.stopped(); place += group.size()) {
      const Token token = shortlist.AtPlace(place);
      top_tokens.Write(row * top_count + place, token.index);
      top_logprobs[row * top_count + place] = log_softmax(token.value);
    }
  }

  template <typename Group>
  KW_HOST_DEVICE void Adjust(StripedRow<Group>& striped, const Range& range, int64_t row) const {
    const int64_t length = striped.length();
    const auto token_of = [&](int64_t i) {
      [&](const auto&... each) { (each.Prefetch(range.first + i), ...); }(
          entries.bias, entries.factor, entries.penalty);
      const int64_t token = entries.tokens.Integer(range.first + i);
      return static_cast<uint32_t>(faults.Check(IndexKind::kIndex, token, 0, length - 1) ? token
                                                                                         : length);
    };
    const auto adjusted = [&](int64_t i, float logit) {
      const float x = logit + entries.bias.Real(range.first + i, 0);
      const float factor = entries.factor.Real(range.first + i, 1);
      return (x < 0 ? x * factor : x / factor) - entries.penalty.Real(range.first + i, 0);
    };
    striped.Edit(entries.copies + row * RoundUp(length, kFragmentSize), range.count, token_of,
                 adjusted);
  }

  template <typename Group>
  KW_HOST_DEVICE static Token Draw(const StripedRow<Group>& striped, Settings settings) {
    const Token best = striped.best();
    const float sharpness = 1 / settings.temperature;
    if (!std::isfinite(sharpness) || !std::isfinite(best.value)) return best;
    const auto weight = [&](float logit) { return QuickExp((logit - best.value) * sharpness); };
    const float widest = kHopeless * settings.temperature;
    const float min_p_gap = Min(-std::log(settings.min_p), kHopeless) * settings.temperature;
    const bool has_top_p = settings.top_p < 1;

    // The nucleus is a share of the mass before min-p, which then has to wait for the first race.
    Shortlist shortlist(striped);
    shortlist.KeepWithin(has_top_p ? widest : min_p_gap);
    if (settings.top_k > 0) shortlist.KeepBest(settings.top_k);

    const MassScale scale(striped.length());
    Token drawn = best;
    bool may_stand = false;
    float nucleus = 0;  // The tokens above one that is inside it weigh less.
    for (bool is_first = true; !striped.group().stopped(); is_first = false) {
      const Tally race = Race(shortlist, settings.dice, scale, weight);
      const float raced = scale.WeightOf(race.mass);
      if (may_stand && raced < nucleus) break;
      drawn = race.winner();
      if (!has_top_p || drawn.index == best.index) break;
      if (is_first) {
        nucleus = settings.top_p * raced;
        if (nucleus <= 1) return best;
        shortlist.KeepWithin(min_p_gap);
      }
      may_stand = shortlist.Admits(drawn);
      if (may_stand && raced - weight(drawn.value) < nucleus) break;
      shortlist.KeepAbove(drawn);
      settings.dice.NextRace();
      if (is_first && settings.top_p < kSmallNucleus && raced > kFlatWeight) {
        shortlist.KeepWithin(GapThatHolds(shortlist, weight, nucleus, raced, widest));
      }
    }
    return drawn;
  }
};

}  // namespace kernelwire
