#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "base/data_type.h"

namespace kernelwire {

// Numbers a graph's named dimensions.
using SymbolId = int32_t;
// The size of each named dimension in one call, by SymbolId.
using Sizes = std::span<const int64_t>;

// A size or stride: a polynomial in named dimensions, in a normal form, so that two Dims are equal
// exactly when they agree at all sizes. Arithmetic that overflows gives an invalid Dim, which
// stays invalid. So does a polynomial that grows beyond kMaxTerms or kMaxDegree.
class Dim {
 public:
  static constexpr size_t kMaxTerms = 64;
  static constexpr size_t kMaxDegree = 16;

  struct Term {
    absl::InlinedVector<SymbolId, 4> symbols;  // Sorted, and never empty.
    int64_t coefficient = 0;                   // Never 0.

    friend bool operator==(const Term& a, const Term& b) = default;
  };

  Dim(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  static Dim Symbol(SymbolId symbol);

  bool valid() const { return valid_; }
  // It is the sum of these.
  int64_t constant_term() const { return constant_; }
  std::span<const Term> terms() const { return terms_; }

  // Its value, if no name affects it.
  std::optional<int64_t> constant() const;
  // The name that it is, if it is nothing more.
  std::optional<SymbolId> symbol() const;
  // Whether it is a multiple of `factor` at all sizes.
  bool IsMultipleOf(int64_t factor) const;
  // The quotient, if there is one that is exact at all sizes.
  std::optional<Dim> DividedBy(const Dim& divisor) const;
  // The quotient by a positive number, rounded up, if one polynomial gives it at all sizes.
  std::optional<Dim> CeilDividedBy(int64_t divisor) const;

  // For sizes that Graph::CheckSizes accepted.
  int64_t Evaluate(Sizes sizes) const;
  // At least its value at any sizes between 0 and `largest`. Saturates.
  int64_t UpperBound(Sizes largest) const;
  // The size of `symbol` at which it equals `value`, given the sizes of its other names, if it is
  // linear in `symbol` and exactly one integer does.
  std::optional<int64_t> SolveFor(SymbolId symbol, int64_t value, Sizes sizes) const;

  // "batch*seq+1", given the names by SymbolId.
  std::string ToString(std::span<const std::string> names) const;

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend bool operator==(const Dim& a, const Dim& b) = default;

 private:
  static Dim Invalid();
  void Add(const Term& term);

  int64_t constant_ = 0;
  absl::InlinedVector<Term, 1> terms_;  // Sorted by degree, then by symbols.
  bool valid_ = true;
};

using Dims = absl::InlinedVector<Dim, 4>;

Dim Volume(std::span<const Dim> dims);
// Row-major strides without gaps.
Dims ContiguousStrides(std::span<const Dim> dims);
// "[batch, 8]".
std::string ToString(std::span<const Dim> dims, std::span<const std::string> names);

}  // namespace kernelwire
