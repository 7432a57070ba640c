#pragma once

// Cumulative sums, for both devices. See item_lowering.h and kernels/common/rowwise/cumsum.h.

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "absl/status/status_macros.h"
#include "graph/ir/data_type.h"
#include "kernels/common/rowwise/cumsum.h"
#include "server/plan/lowering/common/row_layout.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

template <typename Runner, typename Number>
class CumsumLowering {
 public:
  CumsumLowering(RowLayout& rows, VariantBuilder& builder) : rows_(rows), builder_(builder) {}

  // Adds the steps that scan the rows of x into y. At `depth` 0 these are the op's operands, and
  // each further level holds the totals of the segments of the one above.
  void Scan(ValueId x, ValueId y, bool exclusive, bool reverse, int depth = 0) {
    // Temporaries are sized for the variant's largest length. A call uses only its own length.
    const auto bind = [length = rows_.length(), depth](const StepContext& context, ValueId id) {
      TensorRef tensor = context[id];
      tensor.dims[tensor.rank - 1] = LengthAt(depth, context.Evaluate(length));
      return tensor;
    };

    std::optional<ValueId> totals;
    const int64_t segments = LengthAt(depth + 1, builder_.Largest(rows_.length()));
    if (segments > 1) {
      totals = rows_.Temporary(kNumberType, segments);
      builder_.Emit([=](const StepContext& context) {
        const TensorRef in = bind(context, x);
        return Runner::Run(
            SumSegments<Number>{.segments = {in, reverse}, .x = in, .totals = context[totals]},
            context);
      });
      Scan(*totals, *totals, /*exclusive=*/true, /*reverse=*/false, depth + 1);
    }
    builder_.Emit([=](const StepContext& context) {
      const TensorRef in = bind(context, x);
      return Runner::Run(ScanSegments<Number>{.segments = {in, reverse},
                                              .x = in,
                                              .carries = context[totals],
                                              .y = bind(context, y),
                                              .exclusive = exclusive},
                         context);
    });
  }

 private:
  static constexpr DataType kNumberType =
      std::is_integral_v<Number> ? DataType::kInt64 : DataType::kFloat64;

  static int64_t LengthAt(int depth, int64_t length) {
    for (int i = 0; i < depth; ++i) length = CeilDiv(length, RowSegments::kLength);
    return length;
  }

  RowLayout& rows_;
  VariantBuilder& builder_;
};

template <typename Runner>
absl::Status LowerCumsum(const Operation& operation, VariantBuilder& builder) {
  const v1::Cumsum& cumsum = operation.node.cumsum();
  const auto input = static_cast<ValueId>(cumsum.x());
  RowLayout rows(input, RowLayout::Axes().set(cumsum.axis()), builder);
  ABSL_ASSIGN_OR_RETURN(const std::optional<ValueId> x, rows.Input(input, "x"));
  const ValueId y = rows.Output(static_cast<ValueId>(cumsum.y()), "y");
  if (IsFloat(builder.value(cumsum.x()).type)) {
    CumsumLowering<Runner, double>(rows, builder).Scan(*x, y, cumsum.exclusive(), cumsum.reverse());
  } else {
    CumsumLowering<Runner, int64_t>(rows, builder)
        .Scan(*x, y, cumsum.exclusive(), cumsum.reverse());
  }
  return rows.Finish();
}

template <typename Runner>
inline constexpr std::array kCumsumLowerings = {
    Lowering{v1::Node::kCumsum, "cumsum", nullptr, LowerCumsum<Runner>},
};

}  // namespace kernelwire
