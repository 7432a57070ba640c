#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "graph/ir/dim.h"
#include "graph/ir/tensor_info.h"
#include "kernelwire/v1/service.pb.h"
#include "server/plan/bindings.h"

namespace kernelwire {

void CopyFromCord(const absl::Cord& from, std::byte* to);
// In one piece, which gRPC sends without another copy.
absl::Cord CopyToCord(const std::byte* from, int64_t bytes);

// A tensor that travels in a message, laid out at the sizes of one call.
class InlineTensor {
 public:
  InlineTensor(const TensorInfo& info, Sizes sizes);

  // From its first element to its last.
  int64_t size_bytes() const { return BytesOf(type_, reach_); }
  int64_t elements() const { return elements_; }
  // Whether writing every element leaves some of its bits untouched.
  bool has_gaps() const { return reach_ != elements_ || IsSubByte(type_); }

  // Whether `data` has as many bytes or numbers as this tensor.
  absl::Status CheckCount(const BindingSite& site, const v1::TensorData& data) const;
  // Fills all size_bytes() of `to` from a binding's scalar, or from its data that passed the check.
  absl::Status Store(const BindingSite& site, const v1::Binding& binding, std::byte* to) const;
  // The first element, if any, that is an integer beyond what a double always holds exactly.
  std::optional<int64_t> FindUnsafeInteger(const std::byte* from) const;
  v1::TensorData Load(const std::byte* from, bool as_numbers) const;

 private:
  // Calls visit(offset) for each element in row-major order, until it returns false.
  template <typename Visit>
  void ForEachOffset(Visit visit) const;

  DataType type_;
  absl::InlinedVector<int64_t, 4> dims_;
  absl::InlinedVector<int64_t, 4> strides_;
  int64_t elements_ = 1;
  int64_t reach_ = 1;
};

}  // namespace kernelwire
