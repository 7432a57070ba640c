#include "server/plan/lowering/common/rowwise.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <type_traits>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/data_type.h"
#include "server/plan/lowering/common/row_layout.h"

namespace kernelwire {
namespace {

using Axes = RowLayout::Axes;
using OptionalId = std::optional<ValueId>;

constexpr double kDefaultEpsilon = 1e-5;

ValueId Id(int64_t operand) { return static_cast<ValueId>(operand); }

ReduceRows::Mode ModeOf(v1::ReduceMode mode) {
  switch (mode) {
    case v1::REDUCE_MODE_MIN:
      return ReduceRows::Mode::kMin;
    case v1::REDUCE_MODE_MAX:
      return ReduceRows::Mode::kMax;
    case v1::REDUCE_MODE_PROD:
      return ReduceRows::Mode::kProduct;
    default:
      return ReduceRows::Mode::kSum;
  }
}

// See FuseLogSoftmax.
SoftmaxRows::Result SoftmaxResultOf(const Operation& operation) {
  using enum SoftmaxRows::Result;
  if (operation.chain.empty()) return kProbabilities;
  const bool adds = operation.chain.back().pointwise().mode() == v1::POINTWISE_MODE_ADD;
  return adds ? kLogSumExp : kLogProbabilities;
}

// Where the entries of a sample are.
struct EntryValues {
  SampleRows::Entries In(const StepContext& context) const {
    return {.count = context.Evaluate(count),
            .offsets = Setting(context[offsets]),
            .tokens = Setting(context[tokens]),
            .bias = Setting(context[bias]),
            .factor = Setting(context[factor]),
            .penalty = Setting(context[penalty]),
            .copies = static_cast<float*>(context[copies].data)};
  }

  Dim count = 0;
  OptionalId offsets;
  OptionalId tokens;
  OptionalId bias;
  OptionalId factor;
  OptionalId penalty;
  OptionalId copies;
};

class RowwiseLowering {
 public:
  RowwiseLowering(DataType compute, VariantBuilder& builder, RowRunner run)
      : compute_(compute), builder_(builder), run_(run) {}

  // Message is v1::LayerNorm or v1::RmsNorm.
  template <typename Message>
  absl::Status Norm(const Message& norm) {
    constexpr bool kCentered = std::is_same_v<Message, v1::LayerNorm>;
    Axes along;
    const int first = AxisOf(norm.x(), norm.has_axis() ? norm.axis() : -1);
    for (int axis = first; axis < builder_.value(norm.x()).rank(); ++axis) along.set(axis);

    RowLayout rows(Id(norm.x()), along, builder_);
    ABSL_ASSIGN_OR_RETURN(const OptionalId x, rows.Input(Id(norm.x()), "x"));
    ABSL_ASSIGN_OR_RETURN(const OptionalId scale,
                          rows.Input(Optional(norm.has_scale(), norm.scale()), "scale"));
    const ValueId y = rows.Output(Id(norm.y()), "y");
    OptionalId bias;
    OptionalId mean;
    OptionalId inv_std;
    if constexpr (kCentered) {
      ABSL_ASSIGN_OR_RETURN(bias, rows.Input(Optional(norm.has_bias(), norm.bias()), "bias"));
      mean = rows.RowOutput(Optional(norm.has_mean(), norm.mean()), "mean");
      inv_std = rows.RowOutput(Optional(norm.has_inv_std(), norm.inv_std()), "inv_std");
    }
    const double epsilon = norm.has_epsilon() ? norm.epsilon() : kDefaultEpsilon;
    const DataType number = RealFor({norm.x(), norm.y()});
    Emit([=](const StepContext& context) {
      return NormRows{.x = context[x],
                      .scale = context[scale],
                      .bias = context[bias],
                      .y = context[y],
                      .mean = context[mean],
                      .inv_std = context[inv_std],
                      .epsilon = epsilon,
                      .centered = kCentered,
                      .number = number};
    });
    return rows.Finish();
  }

  absl::Status Softmax(const v1::Softmax& softmax, SoftmaxRows::Result result) {
    const int axis = AxisOf(softmax.x(), softmax.has_axis() ? softmax.axis() : -1);
    RowLayout rows(Id(softmax.x()), Axes().set(axis), builder_);
    ABSL_ASSIGN_OR_RETURN(const OptionalId x, rows.Input(Id(softmax.x()), "x"));
    const OptionalId y = result == SoftmaxRows::Result::kLogSumExp
                             ? rows.RowOutput(Id(softmax.y()), "y")
                             : rows.Output(Id(softmax.y()), "y");
    Emit([=, number = RealFor({softmax.x(), softmax.y()})](const StepContext& context) {
      return SoftmaxRows{.x = context[x], .y = context[y], .result = result, .number = number};
    });
    return rows.Finish();
  }

  absl::Status Reduce(const v1::Reduce& reduce) {
    Axes along;
    for (const int axis : reduce.axes()) along.set(AxisOf(reduce.x(), axis));
    RowLayout rows(Id(reduce.x()), along.any() ? along : ~along, builder_);
    ABSL_ASSIGN_OR_RETURN(OptionalId x, rows.Input(Id(reduce.x()), "x"));

    const bool is_whole =
        !IsFloat(TypeOf(reduce.x())) && (!IsFloat(TypeOf(reduce.y())) || !IsFloat(compute_));
    const DataType number = is_whole ? DataType::kInt64 : RealFor({reduce.x(), reduce.y()});
    const auto emit = [&](OptionalId to, const Dim& divisor) {
      Emit([x, to, mode = ModeOf(reduce.mode()), divisor, number](const StepContext& context) {
        return ReduceRows{.x = context[x],
                          .y = context[to],
                          .mode = mode,
                          .divisor = context.Evaluate(divisor),
                          .number = number};
      });
    };
    if (const OptionalId parts = rows.PartResults(*x, number)) {
      emit(parts, 1);
      x = parts;
    }
    emit(rows.RowOutput(Id(reduce.y()), "y"),
         reduce.mode() == v1::REDUCE_MODE_MEAN ? rows.length() : 1);
    return rows.Finish();
  }

  absl::Status Argmax(ValueId input, ValueId output, int axis) {
    RowLayout rows(input, Axes().set(AxisOf(input, axis)), builder_);
    ABSL_ASSIGN_OR_RETURN(const OptionalId x, rows.Input(input, "x"));
    // Comparisons are exact, so the compute type does not matter.
    const DataType type = TypeOf(input);
    const DataType number = !IsFloat(type)               ? DataType::kInt64
                            : type == DataType::kFloat64 ? type
                                                         : DataType::kFloat32;
    const auto emit = [&](OptionalId finalists, OptionalId indices) {
      Emit([=](const StepContext& context) {
        return ArgmaxRows{.x = context[x],
                          .finalists = context[finalists],
                          .indices = context[indices],
                          .number = number};
      });
    };
    const OptionalId finalists = rows.PartResults(*x, DataType::kInt64);
    if (finalists) emit(std::nullopt, finalists);
    emit(finalists, rows.RowOutput(output, "indices"));
    return rows.Finish();
  }

  absl::Status Sample(const v1::Sample& sample) {
    ValueId input = Id(sample.logits());
    if (IsArgmax(sample)) {
      builder_.Note("without a temperature it is an argmax");
      return Argmax(input, Id(sample.tokens()), -1);
    }
    const DataType type = IsHalf(TypeOf(input)) ? TypeOf(input) : DataType::kFloat32;
    if (type != TypeOf(input) || builder_.value(input).stride(-1) != 1) {
      ABSL_ASSIGN_OR_RETURN(input, builder_.Contiguous(input, type, "logits"));
    }
    RowLayout rows(input, Axes().set(AxisOf(input, -1)), builder_);
    ABSL_ASSIGN_OR_RETURN(const OptionalId logits, rows.Input(input, "logits"));
    ABSL_ASSIGN_OR_RETURN(
        const OptionalId temperature,
        rows.RowInput(Optional(sample.has_temperature(), sample.temperature()), "temperature"));
    ABSL_ASSIGN_OR_RETURN(const OptionalId top_k,
                          rows.RowInput(Optional(sample.has_top_k(), sample.top_k()), "top_k"));
    ABSL_ASSIGN_OR_RETURN(const OptionalId top_p,
                          rows.RowInput(Optional(sample.has_top_p(), sample.top_p()), "top_p"));
    ABSL_ASSIGN_OR_RETURN(const OptionalId min_p,
                          rows.RowInput(Optional(sample.has_min_p(), sample.min_p()), "min_p"));
    ABSL_ASSIGN_OR_RETURN(const OptionalId seed,
                          rows.RowInput(Optional(sample.has_seed(), sample.seed()), "seed"));
    ABSL_ASSIGN_OR_RETURN(const OptionalId offset,
                          rows.RowInput(Optional(sample.has_offset(), sample.offset()), "offset"));
    const bool shares_seed = !sample.has_seed() || Volume(builder_.value(sample.seed()).dims) == 1;
    ABSL_ASSIGN_OR_RETURN(const auto entries, SampleEntries(sample, rows));
    const auto output = [&](bool is_set, int64_t id, std::string_view name) {
      return rows.ContiguousOutput(Optional(is_set, id), name);
    };
    const OptionalId tokens = output(true, sample.tokens(), "tokens");
    const OptionalId scores = output(sample.has_scores(), sample.scores(), "scores");
    const OptionalId logprobs = output(sample.has_logprobs(), sample.logprobs(), "logprobs");
    const auto top_count = static_cast<int>(sample.top_count());
    const OptionalId top_tokens = output(top_count > 0, sample.top_tokens(), "top_tokens");
    const OptionalId top_logprobs = output(top_count > 0, sample.top_logprobs(), "top_logprobs");
    Emit([=](const StepContext& context) {
      return SampleRows{.logits = context[logits],
                        .temperature = Setting(context[temperature]),
                        .top_k = Setting(context[top_k]),
                        .top_p = Setting(context[top_p]),
                        .min_p = Setting(context[min_p]),
                        .seed = Setting(context[seed]),
                        .offset = Setting(context[offset]),
                        .shares_seed = shares_seed,
                        .entries = entries.In(context),
                        .faults = context.faults(),
                        .tokens = {context[tokens].data, context[tokens].type},
                        .scores = static_cast<float*>(context[scores].data),
                        .logprobs = static_cast<float*>(context[logprobs].data),
                        .top_count = top_count,
                        .top_tokens = {context[top_tokens].data, context[top_tokens].type},
                        .top_logprobs = static_cast<float*>(context[top_logprobs].data)};
    });
    return rows.Finish();
  }

 private:
  absl::StatusOr<EntryValues> SampleEntries(const v1::Sample& sample, const RowLayout& rows) {
    if (!sample.has_entry_tokens()) return EntryValues();
    const auto list = [&](bool is_set, int64_t id,
                          std::string_view name) -> absl::StatusOr<OptionalId> {
      if (!is_set) return std::nullopt;
      if (Volume(builder_.value(id).dims) == 1) return builder_.View(Id(id), {1}, {0});
      return builder_.Contiguous(Id(id), TypeOf(id), name);
    };
    EntryValues entries = {.count = builder_.value(sample.entry_tokens()).dim(0)};
    ABSL_ASSIGN_OR_RETURN(entries.offsets, list(true, sample.entry_offsets(), "entry_offsets"));
    ABSL_ASSIGN_OR_RETURN(entries.tokens, list(true, sample.entry_tokens(), "entry_tokens"));
    ABSL_ASSIGN_OR_RETURN(entries.bias, list(sample.has_bias(), sample.bias(), "bias"));
    ABSL_ASSIGN_OR_RETURN(entries.factor, list(sample.has_factor(), sample.factor(), "factor"));
    ABSL_ASSIGN_OR_RETURN(entries.penalty, list(sample.has_penalty(), sample.penalty(), "penalty"));
    entries.copies = builder_.Temporary(
        DataType::kFloat32, {rows.rows(), RoundUp(builder_.Largest(rows.length()), kFragmentSize)});
    return entries;
  }

  DataType TypeOf(int64_t id) const { return builder_.value(id).type; }

  int AxisOf(int64_t id, int axis) const {
    return axis < 0 ? axis + builder_.value(id).rank() : axis;
  }

  DataType RealFor(std::initializer_list<int64_t> ids) const {
    const bool wide =
        std::ranges::any_of(ids, [&](int64_t id) { return ExceedsFloat32(TypeOf(id)); });
    return wide || ExceedsFloat32(compute_) ? DataType::kFloat64 : DataType::kFloat32;
  }

  // Adds a step that calls `bind` for each call's RowOp, and runs it.
  template <typename Bind>
  void Emit(Bind bind) {
    builder_.Emit(
        [bind, run = run_](const StepContext& context) { return run(bind(context), context); });
  }

  DataType compute_;
  VariantBuilder& builder_;
  RowRunner run_;
};

}  // namespace

bool IsArgmax(const v1::Sample& sample) {
  return !sample.has_temperature() && !sample.has_top_k() && !sample.has_top_p() &&
         !sample.has_min_p() && !sample.has_entry_tokens() && !sample.has_scores() &&
         !sample.has_logprobs() && !sample.has_top_tokens();
}

absl::Status LowerRowwise(const Operation& operation, VariantBuilder& builder, RowRunner run) {
  const v1::Node& node = operation.node;
  RowwiseLowering lowering(FromProto(node.compute_data_type()), builder, run);
  if (node.has_layer_norm()) return lowering.Norm(node.layer_norm());
  if (node.has_rms_norm()) return lowering.Norm(node.rms_norm());
  if (node.has_softmax()) return lowering.Softmax(node.softmax(), SoftmaxResultOf(operation));
  if (node.has_reduce()) return lowering.Reduce(node.reduce());
  if (node.has_sample()) return lowering.Sample(node.sample());
  const v1::Argmax& argmax = node.argmax();
  return lowering.Argmax(Id(argmax.x()), Id(argmax.indices()),
                         argmax.has_axis() ? argmax.axis() : -1);
}

}  // namespace kernelwire
