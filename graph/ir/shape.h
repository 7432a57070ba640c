#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/data_type.h"

namespace kernelwire {

// Up to kMaxRank sizes, stored inline.
class Shape {
 public:
  using value_type = int64_t;
  using const_iterator = const int64_t*;

  // [0]. The shape of rank 0 is Empty().
  Shape() = default;
  // The rank must be at most kMaxRank: use Create for sizes that come from outside the program.
  Shape(std::initializer_list<int64_t> dims);
  explicit Shape(std::span<const int64_t> dims);

  static absl::StatusOr<Shape> Create(std::span<const int64_t> dims);
  static Shape Empty() { return Shape(std::span<const int64_t>()); }

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  int64_t& operator[](int axis) { return dims_[axis]; }

  size_t size() const { return rank_; }
  const int64_t* data() const { return dims_.data(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + rank_; }

  // Fails if it overflows.
  absl::StatusOr<int64_t> Product() const;
  // The dimensions from `begin` up to, but not including, `end`.
  absl::StatusOr<Shape> Slice(int begin, int end) const;
  // In `target`, 0 copies this shape's dimension and one -1 is inferred.
  absl::StatusOr<Shape> Reshape(const Shape& target) const;

  // "2, 3, 4".
  std::string ToString() const;

  friend bool operator==(const Shape& a, const Shape& b);
  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape);
  template <typename Sink>
  friend void AbslStringify(Sink& sink, const Shape& shape) {
    sink.Append(shape.ToString());
  }

 private:
  std::array<int64_t, kMaxRank> dims_ = {};
  int rank_ = 1;
};

}  // namespace kernelwire

// Agrees with PaddlePaddle's. It is for hash tables, and too weak to identify anything.
template <>
struct std::hash<kernelwire::Shape> {
  size_t operator()(const kernelwire::Shape& shape) const noexcept;
};
