#include "tests/fuzz/graph_mutator.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "graph/ir/graph.h"
#include "graph/ir/operands.h"
#include "kernelwire/v1/operand.pb.h"
#include "tests/fuzz/message_mutator.h"
#include "tests/support/parse_graph.h"

namespace kernelwire::fuzz {
namespace {

using Ints = google::protobuf::RepeatedField<int64_t>;

// Nodes that take nearly any tensor X and give Y. O is another tensor of the graph, N a new input
// with X's dims, M a new matrix, I new indices, A an axis of X and P a permutation of them.
constexpr auto kNodes = std::to_array<std::string_view>({
    "pointwise {mode: $UNARY inputs: $X output: $Y}",
    "pointwise {mode: $BINARY inputs: [$X, $O] output: $Y}",
    "pointwise {mode: $BINARY inputs: [$N, $X] output: $Y}",
    "matmul {a: $X b: $M c: $Y}",
    "rms_norm {x: $X y: $Y axis: $A}",
    "layer_norm {x: $X scale: $N y: $Y}",
    "softmax {x: $X y: $Y axis: $A}",
    "reduce {mode: REDUCE_MODE_SUM x: $X y: $Y axes: $A keep_dims: true}",
    "argmax {x: $X indices: $Y axis: $A}",
    "cumsum {x: $X y: $Y axis: $A reverse: true}",
    "reshape {input: $X output: $Y dims: [0, -1]}",
    "reshape {input: $X output: $Y dims: [1, -1, 2]}",
    "transpose {input: $X output: $Y permutation: [$P]}",
    "slice {input: $X output: $Y ranges {axis: $A begin: 1}}",
    "slice {input: $X output: $Y ranges {axis: $A step: 2}}",
    "concatenate {inputs: [$X, $N] output: $Y axis: $A}",
    "gather {data: $X indices: $I output: $Y axis: $A}",
    "quantize {x: $X scale: $N y: $Y block_size: 1 axis: $A}",
});

// Edits a valid graph, whose resolved form tells what each tensor's dims are.
class Editor {
 public:
  Editor(v1::Graph& proto, const Graph& graph, Random& random)
      : proto_(proto),
        graph_(graph),
        random_(random),
        tensor_(random.Pick(*proto.mutable_tensors())),
        resolved_(Resolved(tensor_.uid())),
        axis_(static_cast<int>(random.Below(resolved_.dims_size()))) {}

  void Edit() {
    (this->*random_.Pick({&Editor::Resize, &Editor::Resize, &Editor::NameDim, &Editor::Retype,
                          &Editor::Restride, &Editor::AddNode, &Editor::AddNode,
                          &Editor::AddOperand, &Editor::ChangeRole}))();
  }

 private:
  // Every dimension of one size gets another.
  void Resize() {
    const int64_t from = resolved_.dims(axis_);
    const int64_t to = random_.OneIn(6)
                           ? random_.EdgeInteger()
                           : random_.Pick<int64_t>({1, from + 1, from - 1, from * 2, from / 2,
                                                    from + 8, 1 + random_.Below(300)});
    const auto replace = [&](Ints* values) { std::ranges::replace(*values, from, to); };
    for (v1::Tensor& tensor : *proto_.mutable_tensors()) {
      replace(tensor.mutable_dims());
      if (from != 1) replace(tensor.mutable_strides());
    }
    for (v1::Node& node : *proto_.mutable_nodes()) {
      if (node.has_reshape()) replace(node.mutable_reshape()->mutable_dims());
      if (node.has_broadcast()) replace(node.mutable_broadcast()->mutable_dims());
    }
  }

  // Every dimension of one size gets a name, so that a call can make it smaller or empty.
  void NameDim() {
    const int64_t size = resolved_.dims(axis_);
    const std::string name =
        absl::StrCat("d", size, random_.Pick({"", "", "+1", "-1", "*2", "*n"}));
    for (v1::Tensor& tensor : *proto_.mutable_tensors()) {
      while (tensor.dim_names_size() < tensor.dims_size()) tensor.add_dim_names();
      for (int axis = 0; axis < tensor.dims_size(); ++axis) {
        if (tensor.dims(axis) == size) tensor.set_dim_names(axis, name);
      }
    }
  }

  // One tensor gets another type, or all of its type do.
  void Retype() {
    const v1::DataType type = AnyType();
    if (random_.OneIn(2)) return tensor_.set_data_type(type);
    for (v1::Tensor& tensor : *proto_.mutable_tensors()) {
      if (Resolved(tensor.uid()).data_type() == resolved_.data_type()) tensor.set_data_type(type);
    }
  }

  // Permuted, padded, repeating or far-flung, and perhaps without alignment.
  void Restride() {
    tensor_.mutable_strides()->Assign(resolved_.dims().begin(), resolved_.dims().end());
    std::vector<int> order = Axes(/*shuffled=*/random_.OneIn(2));
    uint64_t stride = 1;  // Unsigned, so that it may wrap.
    for (; !order.empty(); order.pop_back()) {
      if (random_.OneIn(4)) stride += random_.Pick({1, 8, 64});
      tensor_.set_strides(order.back(), static_cast<int64_t>(stride));
      stride *= resolved_.dims(order.back());
    }
    if (random_.OneIn(4)) tensor_.set_strides(axis_, random_.OneIn(3) ? random_.EdgeInteger() : 0);
    if (random_.OneIn(3)) tensor_.set_alignment(1);
  }

  // A node reads the tensor, and gives a new output or takes the tensor's place for its readers.
  void AddNode() {
    const int64_t input = tensor_.uid();
    const int64_t other = random_.Pick(proto_.tensors()).uid();
    v1::Tensor& output = AddTensor();
    if (random_.OneIn(2)) {
      output.set_is_virtual(true);
      output.set_data_type(resolved_.data_type());
      for (v1::Node& node : *proto_.mutable_nodes()) {
        const auto writes = [&](const Operand& o) { return o.is_output() && o.tensor == input; };
        if (std::ranges::any_of(OperandsOf(node), writes)) continue;
        RenumberOperands(node, [&](int64_t uid) { return uid == input ? output.uid() : uid; });
      }
    }

    std::string text(random_.Pick(kNodes));
    const auto fill = [&text](std::string_view key, const absl::AlphaNum& value) {
      absl::StrReplaceAll({{key, value.Piece()}}, &text);
    };
    const auto input_for = [&](std::string_view key) -> v1::Tensor* {
      if (text.find(key) == std::string::npos) return nullptr;
      v1::Tensor& tensor = AddTensor();
      fill(key, tensor.uid());
      return &tensor;
    };
    fill("$UNARY", 1 + random_.Below(v1::POINTWISE_MODE_NOT));
    fill("$BINARY", v1::POINTWISE_MODE_ADD + random_.Below(16));
    fill("$X", input);
    fill("$Y", output.uid());
    fill("$O", other);
    fill("$A", axis_);
    fill("$P", absl::StrJoin(Axes(/*shuffled=*/true), ","));
    if (v1::Tensor* like = input_for("$N")) {
      for (int axis = 0; axis < resolved_.dims_size(); ++axis) AddDim(*like, resolved_, axis);
    }
    if (v1::Tensor* matrix = input_for("$M")) {
      for (int i = 0; i < 2; ++i) AddDim(*matrix, resolved_, resolved_.dims_size() - 1);
    }
    if (v1::Tensor* indices = input_for("$I")) {
      AddDim(*indices, resolved_, axis_);
      indices->set_data_type(v1::DATA_TYPE_INT32);
    }
    *proto_.add_nodes() = ParseText<v1::Node>(text);
  }

  // Fills one of a node's optional operands, with dims borrowed from its other operands.
  void AddOperand() {
    v1::Node& node = random_.Pick(*proto_.mutable_nodes());
    const std::vector<Operand> operands = OperandsOf(node);
    google::protobuf::Message& op = *v1::Node::GetReflection()->MutableMessage(
        &node, v1::Node::GetDescriptor()->FindFieldByNumber(node.op_case()));
    std::vector<const google::protobuf::FieldDescriptor*> inputs, outputs;
    for (int i = 0; i < op.GetDescriptor()->field_count(); ++i) {
      const google::protobuf::FieldDescriptor* field = op.GetDescriptor()->field(i);
      const v1::OperandRole role = field->options().GetExtension(v1::operand);
      if (role == v1::OPERAND_ROLE_OPTIONAL_INPUT) inputs.push_back(field);
      if (role == v1::OPERAND_ROLE_OPTIONAL_OUTPUT) outputs.push_back(field);
    }
    if (!outputs.empty() && random_.OneIn(5)) {
      return op.GetReflection()->SetInt64(&op, random_.Pick(outputs), AddTensor().uid());
    }
    if (inputs.empty()) return MutateField(op, random_);

    v1::Tensor& tensor = AddTensor();
    op.GetReflection()->SetInt64(&op, random_.Pick(inputs), tensor.uid());
    tensor.set_data_type(random_.Pick({v1::DATA_TYPE_FLOAT32, v1::DATA_TYPE_FLOAT32,
                                       v1::DATA_TYPE_INT32, v1::DATA_TYPE_INT64, AnyType()}));
    const v1::Tensor& model = Resolved(random_.Pick(operands).tensor);
    for (int axis = 0; axis < model.dims_size(); ++axis) {
      if (random_.OneIn(model.dims_size())) AddDim(tensor, model, axis);
    }
    if (tensor.dims().empty()) tensor.add_dims(1);
  }

  // An intermediate result becomes an output or the reverse, or an input becomes a scalar.
  void ChangeRole() {
    if (tensor_.dims().empty()) return tensor_.set_is_virtual(!tensor_.is_virtual());
    tensor_.clear_dims();
    tensor_.clear_dim_names();
    tensor_.clear_strides();
    tensor_.set_is_runtime_value(random_.OneIn(2));
    if (tensor_.is_runtime_value()) return;
    tensor_.clear_data_type();
    MutateField(*tensor_.mutable_value(), random_);
  }

  const v1::Tensor& Resolved(int64_t uid) const {
    return graph_.descriptor(*graph_.FindTensorByUid(uid));
  }

  v1::Tensor& AddTensor() {
    v1::Tensor& tensor = *proto_.add_tensors();
    tensor.set_uid(100 + random_.Below(1 << 20));
    return tensor;
  }

  static void AddDim(v1::Tensor& tensor, const v1::Tensor& model, int axis) {
    tensor.add_dims(model.dims(axis));
    tensor.add_dim_names(model.dim_names().empty() ? "" : model.dim_names(axis));
  }

  v1::DataType AnyType() {
    // The first three are the floats that have the most kernels.
    return static_cast<v1::DataType>(1 + random_.Below(random_.OneIn(2) ? 3 : kDataTypeCount));
  }

  std::vector<int> Axes(bool shuffled) {
    std::vector<int> axes(resolved_.dims_size());
    std::iota(axes.begin(), axes.end(), 0);
    for (int& axis : axes) std::swap(axis, shuffled ? random_.Pick(axes) : axis);
    return axes;
  }

  v1::Graph& proto_;
  const Graph& graph_;
  Random& random_;
  // What the edit is about.
  v1::Tensor& tensor_;
  const v1::Tensor& resolved_;
  const int axis_;
};

}  // namespace

void MutateGraph(v1::Graph& graph, Random& random) {
  if (random.OneIn(3)) return MutateField(graph, random);
  const absl::StatusOr<Graph> valid = Graph::Create(graph);
  if (!valid.ok()) return MutateField(graph, random);
  Editor(graph, *valid, random).Edit();
}

}  // namespace kernelwire::fuzz
