#pragma once

// What each pointwise op computes, for every kernel on both devices.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/element.h"
#include "kernels/common/elementwise/pointwise_program.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {
namespace pointwise_internal {

template <typename Real>
KW_HOST_DEVICE_OUTLINED Real Sin(Real x) {
  return std::sin(x);
}

template <typename Real>
KW_HOST_DEVICE_OUTLINED Real Cos(Real x) {
  return std::cos(x);
}

template <typename Real>
KW_HOST_DEVICE_OUTLINED Real Pow(Real x, Real y) {
  return std::pow(x, y);
}

// Integers wrap around, as unsigned ones do.
KW_HOST_DEVICE int64_t Negate(int64_t x) { return static_cast<int64_t>(-static_cast<uint64_t>(x)); }

KW_HOST_DEVICE int64_t Divide(int64_t x, int64_t y) {
  if (y == 0) return 0;
  return y == -1 ? Negate(x) : x / y;
}

// A negative power truncates, as a quotient does.
KW_HOST_DEVICE int64_t IntegerPow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits /= 2, square *= square) {
    if (bits % 2 != 0) power *= square;
  }
  return static_cast<int64_t>(power);
}

// Gives `map` a function of three numbers, whatever the op's arity.
template <typename Number, typename Map>
struct Mapper {
  template <typename Function>
  KW_HOST_DEVICE void Unary(Function f) const {
    map([f](Number x, Number, Number) { return static_cast<Number>(f(x)); });
  }
  template <typename Function>
  KW_HOST_DEVICE void Binary(Function f) const {
    map([f](Number x, Number y, Number) { return static_cast<Number>(f(x, y)); });
  }

  Map& map;
};

template <typename Map>
KW_HOST_DEVICE void MapArithmetic(PointwiseOp op,
                                  const PointwiseAttributes<int64_t>& /*attributes*/,
                                  Mapper<int64_t, Map> mapper) {
  using enum PointwiseOp;
  switch (op) {
    case kNeg:
      return mapper.Unary([](int64_t x) { return Negate(x); });
    case kAbs:
      return mapper.Unary([](int64_t x) { return x < 0 ? Negate(x) : x; });
    case kAdd:
      return mapper.Binary([](uint64_t x, uint64_t y) { return x + y; });
    case kSub:
      return mapper.Binary([](uint64_t x, uint64_t y) { return x - y; });
    case kMul:
      return mapper.Binary([](uint64_t x, uint64_t y) { return x * y; });
    case kDiv:
      return mapper.Binary([](int64_t x, int64_t y) { return Divide(x, y); });
    case kPow:
      return mapper.Binary([](int64_t x, int64_t y) { return IntegerPow(x, y); });
    default:
      return mapper.Unary([](int64_t x) { return x; });
  }
}

template <typename Real, typename Map>
KW_HOST_DEVICE void MapArithmetic(PointwiseOp op, const PointwiseAttributes<Real>& attributes,
                                  Mapper<Real, Map> mapper) {
  using enum PointwiseOp;
  const Real factor = attributes.factor;
  switch (op) {
    case kNeg:
      return mapper.Unary([](Real x) { return -x; });
    case kAbs:
      return mapper.Unary([](Real x) { return std::abs(x); });
    case kReciprocal:
      return mapper.Unary([](Real x) { return 1 / x; });
    case kFloor:
      return mapper.Unary([](Real x) { return std::floor(x); });
    case kCeil:
      return mapper.Unary([](Real x) { return std::ceil(x); });
    case kRound:
      return mapper.Unary([](Real x) { return std::rint(x); });
    case kExp:
      return mapper.Unary([](Real x) { return Exp(x); });
    case kLog:
      return mapper.Unary([](Real x) { return std::log(x); });
    case kSqrt:
      return mapper.Unary([](Real x) { return std::sqrt(x); });
    case kRsqrt:
      return mapper.Unary([](Real x) { return Rsqrt(x); });
    case kSin:
      return mapper.Unary([](Real x) { return Sin(x); });
    case kCos:
      return mapper.Unary([](Real x) { return Cos(x); });
    case kErf:
      return mapper.Unary([](Real x) { return std::erf(x); });
    case kTanh:
      return mapper.Unary([](Real x) { return std::tanh(x); });
    case kSigmoid:
      return mapper.Unary([](Real x) { return Sigmoid(x); });
    case kGelu:
      return mapper.Unary([](Real x) { return Gelu(x); });
    case kGeluTanh:
      return mapper.Unary([](Real x) { return GeluTanh(x); });
    case kSwish:
      return mapper.Unary([factor](Real x) { return Swish(x, factor); });
    case kElu:
      return mapper.Unary([factor](Real x) { return x > 0 ? x : factor * std::expm1(x); });
    case kSoftplus:
      return mapper.Unary([factor](Real x) { return Softplus(x, factor); });
    case kAdd:
      return mapper.Binary([](Real x, Real y) { return x + y; });
    case kSub:
      return mapper.Binary([](Real x, Real y) { return x - y; });
    case kMul:
      return mapper.Binary([](Real x, Real y) { return x * y; });
    case kDiv:
      return mapper.Binary([](Real x, Real y) { return x / y; });
    case kPow:
      return mapper.Binary([](Real x, Real y) { return Pow(x, y); });
    default:
      return mapper.Unary([](Real x) { return x; });
  }
}

}  // namespace pointwise_internal

template <typename Number>
KW_HOST_DEVICE PointwiseAttributes<Number> AttributesAs(const PointwiseAttributes<double>& wide) {
  return {.factor = ConvertNumber<Number>(wide.factor),
          .lower = ConvertNumber<Number>(wide.lower),
          .upper = ConvertNumber<Number>(wide.upper)};
}

// Calls map(f) once, where f(x, y, z) computes `op` and ignores the arguments beyond its arity. A
// loop inside `map` is thus compiled for each op, and the choice is paid for once per loop.
//
// With integers, the op is one whose exact result is an integer, and ReLU has no slope.
template <typename Number, typename Map>
KW_HOST_DEVICE void WithFunction(PointwiseOp op, const PointwiseAttributes<Number>& attributes,
                                 Map map) {
  using enum PointwiseOp;
  const pointwise_internal::Mapper<Number, Map> mapper{map};
  switch (op) {
    case kRelu:
      if (attributes.factor == 0) {
        return mapper.Unary([a = attributes](Number x) { return Min(Max(x, a.lower), a.upper); });
      }
      return mapper.Unary([a = attributes](Number x) {
        return Min(x < a.lower ? a.lower + a.factor * (x - a.lower) : x, a.upper);
      });
    case kMin:
      return mapper.Binary([](Number x, Number y) { return Min(x, y); });
    case kMax:
      return mapper.Binary([](Number x, Number y) { return Max(x, y); });
    case kEq:
      return mapper.Binary([](Number x, Number y) { return x == y; });
    case kNe:
      return mapper.Binary([](Number x, Number y) { return x != y; });
    case kLt:
      return mapper.Binary([](Number x, Number y) { return x < y; });
    case kLe:
      return mapper.Binary([](Number x, Number y) { return x <= y; });
    case kGt:
      return mapper.Binary([](Number x, Number y) { return x > y; });
    case kGe:
      return mapper.Binary([](Number x, Number y) { return x >= y; });
    case kNot:
      return mapper.Unary([](Number x) { return x == 0; });
    case kAnd:
      return mapper.Binary([](Number x, Number y) { return x != 0 && y != 0; });
    case kOr:
      return mapper.Binary([](Number x, Number y) { return x != 0 || y != 0; });
    case kXor:
      return mapper.Binary([](Number x, Number y) { return (x != 0) != (y != 0); });
    case kSelect:
      return map([](Number x, Number y, Number z) { return x != 0 ? y : z; });
    default:
      return pointwise_internal::MapArithmetic(op, attributes, mapper);
  }
}

}  // namespace kernelwire
