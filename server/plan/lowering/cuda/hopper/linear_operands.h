#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/matmul/hopper/linear.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// A hopper::Linear at planning time. Each factory refuses, with the reason, what that struct cannot
// say; a kernel may take less.
class LinearOperands {
 public:
  // A matmul with its prologue and epilogue.
  static absl::StatusOr<LinearOperands> OfMatmul(const Operation& operation,
                                                 const VariantBuilder& builder);
  // A norm by itself, from a to c.
  static absl::StatusOr<LinearOperands> OfNorm(const MatmulFusion::Norm& norm, ValueId x, ValueId y,
                                               const VariantBuilder& builder);

  // All that is the same in every call, which leaves out the rows and every address.
  const hopper::Linear& fixed() const { return fixed_; }
  hopper::Linear Bind(const StepContext& context) const;

 private:
  class Reader;

  // A value as a matrix, or nothing.
  struct Table {
    hopper::Rows AsRows(const StepContext& context) const;
    hopper::BlockTable AsBlocks(const StepContext& context) const;
    hopper::TokenTable AsTokens(const StepContext& context) const;

    std::optional<ValueId> id;
    Dim outer_stride;
    Dim inner_stride;
    int column_shift = 0;
  };
  struct Weights {
    hopper::Weights Bind(const StepContext& context) const;

    Table values, scale, zero_point, bias;
  };
  struct Rotation {
    hopper::Rotation Bind(const StepContext& context) const;

    NodeId node = 0;
    hopper::HeadRange heads;
    Table y, cos, sin, positions;
    bool interleaved = false;
  };
  struct Append {
    hopper::CacheWrite Bind(const StepContext& context) const;

    NodeId node = 0;
    hopper::HeadRange heads;
    bool rotated = false;
    ValueId cache = 0;
    Table starts, page_table;
  };

  hopper::Linear fixed_;
  Dim rows_;
  Dim tokens_ = 1;
  Table a_, norm_scale_, norm_bias_, residual_, c_;
  Weights weights_, up_;
  std::optional<Rotation> rotation_;
  std::vector<Append> appends_;
};

}  // namespace kernelwire::cuda
