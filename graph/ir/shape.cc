#include "graph/ir/shape.h"

#include <algorithm>
#include <optional>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace kernelwire {

Shape::Shape(std::initializer_list<int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}

Shape::Shape(std::span<const int64_t> dims) : rank_(static_cast<int>(dims.size())) {
  CHECK_LE(dims.size(), dims_.size());
  std::ranges::copy(dims, dims_.begin());
}

absl::StatusOr<Shape> Shape::Create(std::span<const int64_t> dims) {
  if (dims.size() > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("a shape has at most ", kMaxRank, " dimensions, not ", dims.size()));
  }
  return Shape(dims);
}

absl::StatusOr<int64_t> Shape::Product() const {
  if (std::ranges::find(*this, 0) != end()) return 0;
  int64_t product = 1;
  for (const int64_t dim : *this) {
    if (__builtin_mul_overflow(product, dim, &product)) {
      return absl::InvalidArgumentError(absl::StrCat("the product of [", *this, "] overflows"));
    }
  }
  return product;
}

absl::StatusOr<Shape> Shape::Slice(int begin, int end) const {
  if (begin < 0 || begin > end || end > rank_) {
    return absl::InvalidArgumentError(
        absl::StrCat(begin, "..", end, " is not a range of the dimensions of [", *this, "]"));
  }
  return Shape(std::span(data() + begin, data() + end));
}

absl::StatusOr<Shape> Shape::Reshape(const Shape& target) const {
  const auto refuse = [&](std::string_view cause) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot reshape [", *this, "] to [", target, "]: ", cause));
  };
  if (std::ranges::any_of(*this, [](int64_t dim) { return dim < 0; })) {
    return refuse("a size is negative");
  }
  Shape result = target;
  std::optional<int> inferred;
  for (int axis = 0; axis < target.rank(); ++axis) {
    if (target[axis] == 0) {
      if (axis >= rank_) return refuse("a 0 has no dimension to copy");
      result[axis] = dims_[axis];
    } else if (target[axis] < 0) {
      if (target[axis] != -1 || inferred) return refuse("only one size may be negative, as -1");
      inferred = axis;
      result[axis] = 1;
    }
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t count, Product());
  ABSL_ASSIGN_OR_RETURN(const int64_t given, result.Product());
  if (inferred) {
    if (given == 0 || count % given != 0) return refuse("no one size fits the -1");
    result[*inferred] = count / given;
  } else if (count != given) {
    return refuse("the element counts differ");
  }
  return result;
}

std::string Shape::ToString() const { return absl::StrJoin(*this, ", "); }

bool operator==(const Shape& a, const Shape& b) { return std::ranges::equal(a, b); }

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << shape.ToString();
}

}  // namespace kernelwire

size_t std::hash<kernelwire::Shape>::operator()(const kernelwire::Shape& shape) const noexcept {
  uint64_t hash = shape.size();
  for (const int64_t dim : shape) {
    hash ^= static_cast<uint64_t>(dim) + 0x9e3779b9 + (hash << 6) + (hash >> 2);
  }
  return hash;
}
