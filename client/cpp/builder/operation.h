#pragma once

// The life cycle of an operation, the same for every op in ops.h:
//
//   absl::StatusOr<Operation<Matmul>> matmul = OperationBuilder<Matmul>()
//       .Set(Matmul::kA, a).Set(Matmul::kB, b).Set(Matmul::kC, c)
//       .SetComputeDataType(DataType::kFloat32)
//       .Finalize();
//
// A builder can only be set and an operation only read, and only Finalize makes an operation.

#include <concepts>
#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "client/cpp/builder/attribute.h"
#include "client/cpp/builder/untyped_operation.h"
#include "graph/ir/tensor_descriptor.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire::client {

template <typename Op>
class OperationBuilder;

namespace internal {

// The alternative of UntypedOperation::Element that holds a T.
template <typename T>
using Stored = std::conditional_t<Integer<T> || std::is_enum_v<T>, int64_t, T>;

}  // namespace internal

// A valid, immutable operation.
template <typename Op>
class Operation {
 public:
  v1::Node::OpCase kind() const { return untyped_.kind(); }
  const std::string& name() const { return untyped_.name; }
  DataType compute_data_type() const { return untyped_.compute_data_type; }

  // An attribute that was not set is nullopt, empty, zero or false, as its type allows.
  template <typename Held>
  Held Get(Attribute<typename Op::Proto, Held> attribute) const {
    using Element = typename internal::AttributeTraits<Held>::Element;
    std::vector<Element> elements;
    for (const auto& element : untyped_.Get(attribute.name)) {
      elements.push_back(static_cast<Element>(std::get<internal::Stored<Element>>(element)));
    }
    if constexpr (std::same_as<Held, std::vector<Element>>) {
      return elements;
    } else {
      return elements.empty() ? Held() : Held(elements.front());
    }
  }

  // In the order of the op's fields: a, b, c for a matmul.
  std::vector<TensorDescriptor> tensors() const { return untyped_.Tensors(); }
  v1::Node ToNode() const { return untyped_.ToNode(); }

  std::string ToString() const { return untyped_.ToString(); }
  friend std::ostream& operator<<(std::ostream& stream, const Operation& operation) {
    return stream << operation.ToString();
  }

 private:
  friend class OperationBuilder<Op>;

  explicit Operation(internal::UntypedOperation untyped) : untyped_(std::move(untyped)) {}

  internal::UntypedOperation untyped_;
};

template <typename Op>
class OperationBuilder {
 public:
  OperationBuilder& SetName(std::string_view name) {
    untyped_.name = name;
    return *this;
  }

  OperationBuilder& SetComputeDataType(DataType type) {
    untyped_.compute_data_type = type;
    return *this;
  }

  // Copies `value`. A list may be given in braces.
  template <typename Held, typename Traits = internal::AttributeTraits<Held>,
            internal::ValueFor<typename Traits::Argument> Value = typename Traits::Argument>
  OperationBuilder& Set(Attribute<typename Op::Proto, Held> attribute, const Value& value) {
    using Stored = internal::Stored<typename Traits::Element>;
    if constexpr (std::same_as<typename Traits::Argument, typename Traits::Element>) {
      untyped_.Set(attribute.name, {static_cast<Stored>(value)});
    } else {
      const std::vector<Stored> elements(value.begin(), value.end());
      untyped_.Set(attribute.name, {elements.begin(), elements.end()});
    }
    return *this;
  }

  // Requires the op's operands, each valid alone and with a uid, and a compute type. It applies the
  // op's own rules too, unless named dimensions or ragged offsets leave that to
  // GraphBuilder::Build. The error carries every fault. Later changes to the builder do not reach
  // the operation.
  absl::StatusOr<Operation<Op>> Finalize() const {
    if (absl::Status status = untyped_.Validate(); !status.ok()) return status;
    return Operation<Op>(untyped_);
  }

  std::string ToString() const { return untyped_.ToString(); }
  friend std::ostream& operator<<(std::ostream& stream, const OperationBuilder& builder) {
    return stream << builder.ToString();
  }

 private:
  friend class GraphBuilder;

  internal::UntypedOperation untyped_{*Op::Proto::descriptor()};
};

}  // namespace kernelwire::client
