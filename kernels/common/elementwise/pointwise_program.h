#pragma once

#include <array>
#include <cstdint>

#include "base/data_type.h"

namespace kernelwire {

// The numbers are those of the protocol's PointwiseMode.
enum class PointwiseOp : uint8_t {
  kIdentity = 1,
  kCast,
  kNeg,
  kAbs,
  kReciprocal,
  kFloor,
  kCeil,
  kRound,
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kSin,
  kCos,
  kErf,
  kTanh,
  kSigmoid,
  kRelu,
  kGelu,
  kGeluTanh,
  kSwish,
  kElu,
  kSoftplus,
  kNot,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMin,
  kMax,
  kEq,
  kNe,
  kLt,
  kLe,
  kGt,
  kGe,
  kAnd,
  kOr,
  kXor,
  kSelect,
};

// The attributes of the activations.
template <typename Number>
struct PointwiseAttributes {
  Number factor = 0;  // ReLU's slope, ELU's alpha, or the beta of Swish and softplus.
  Number lower = 0;   // ReLU's clips.
  Number upper = 0;
};

// A chain of pointwise nodes, as straight-line code that computes one element of the output.
//
// An instruction converts its sources to its `number` type, applies its op, and casts the result to
// its `result` type. So a cast is an instruction that does nothing in between. The last
// instruction's result is the output.
struct PointwiseProgram {
  static constexpr int kMaxNodes = 16;
  // A node is one instruction, or two if it selects by a condition that its number type cannot
  // hold.
  static constexpr int kMaxInstructions = 2 * kMaxNodes;
  static constexpr int kMaxSources = 3;
  static constexpr int kMaxConstants = kMaxNodes * kMaxSources;

  struct Source {
    enum class Kind : uint8_t { kInput, kConstant, kResult };

    Kind kind = Kind::kInput;
    uint8_t index = 0;  // Of the input, the constant or the earlier instruction.
    DataType type = DataType::kUnset;

    friend bool operator==(const Source& a, const Source& b) = default;
  };

  struct Instruction {
    PointwiseOp op = PointwiseOp::kIdentity;
    DataType number = DataType::kFloat32;  // Float32, float64 or int64.
    DataType result = DataType::kFloat32;
    uint8_t source_count = 0;
    std::array<Source, kMaxSources> sources;
    PointwiseAttributes<double> attributes;
  };

  int size = 0;
  std::array<Instruction, kMaxInstructions> instructions;
  std::array<uint64_t, kMaxConstants> constants = {};  // As codes of their readers' number types.
};

}  // namespace kernelwire
