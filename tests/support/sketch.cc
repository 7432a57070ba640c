#include "tests/support/sketch.h"

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "google/protobuf/text_format.h"
#include "graph/ir/operands.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

using google::protobuf::TextFormat;

Sketch::Sketch() {
  proto_.set_io_data_type(v1::DATA_TYPE_FLOAT32);
  proto_.set_intermediate_data_type(v1::DATA_TYPE_FLOAT32);
  proto_.set_compute_data_type(v1::DATA_TYPE_FLOAT32);
}

int64_t Sketch::Input(const std::vector<int64_t>& dims, std::string_view fields) {
  const int64_t uid = proto_.tensors_size();
  v1::Tensor& tensor = *proto_.add_tensors();
  tensor.set_uid(uid);
  tensor.set_name(absl::StrCat("t", uid));
  tensor.mutable_dims()->Assign(dims.begin(), dims.end());
  return Set(uid, fields);
}

int64_t Sketch::Node(std::string_view fields) {
  const int64_t output = Input({}, "is_virtual: true");
  const std::string text = absl::StrReplaceAll(fields, {{"$", absl::StrCat(output)}});
  CHECK(TextFormat::ParseFromString(text, proto_.add_nodes())) << text;
  return output;
}

int64_t Sketch::Set(int64_t uid, std::string_view fields) {
  CHECK(TextFormat::MergeFromString(fields, proto_.mutable_tensors(static_cast<int>(uid))));
  return uid;
}

int64_t Sketch::Output(int64_t uid) { return Set(uid, "is_virtual: false"); }

int64_t Sketch::Matmul(int64_t a, int64_t b) {
  return Node(absl::StrFormat("matmul { a: %d b: %d c: $ }", a, b));
}

int64_t Sketch::Pointwise(std::string_view mode, const std::vector<int64_t>& inputs,
                          std::string_view fields) {
  return Node(absl::StrFormat("pointwise { mode: POINTWISE_MODE_%s inputs: [%s] output: $ %s }",
                              mode, absl::StrJoin(inputs, ","), fields));
}

int64_t Sketch::View(std::string_view op, int64_t input, std::string_view fields) {
  return Node(absl::StrFormat("%s { input: %d output: $ %s }", op, input, fields));
}

int64_t Sketch::Append(int64_t cache, int64_t values) {
  const int64_t positions = Input({1}, "data_type: DATA_TYPE_INT32");
  return Node(absl::StrFormat("cache_append { cache: %d values: %d positions: %d output: $ }",
                              cache, values, positions));
}

Graph Sketch::Build() const {
  absl::StatusOr<Graph> graph = Graph::Create(proto_);
  CHECK_OK(graph);
  return *std::move(graph);
}

Planned::Planned(const Sketch& sketch, bool fuse) : graph(sketch.Build()), program(graph) {
  DropUnused(program);
  CHECK_OK(AssignLayouts(graph, program));
  if (fuse) {
    FuseEpilogues(program);
    FuseChains(graph.symbol_maxima(), program);
  }
}

ValueId Planned::id(int64_t uid) const { return graph.FindTensorByUid(uid).value_or(-1); }

bool Planned::ShareStorage(int64_t uid, int64_t other_uid) const {
  return program.values.storage(id(uid)) == program.values.storage(id(other_uid));
}

std::vector<std::string> Planned::Ops() const {
  std::vector<std::string> ops;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::Kind::kKernel) {
      ops.emplace_back(OpName(instruction.operation.node));
    } else {
      ops.emplace_back(instruction.kind == Instruction::Kind::kView ? "view" : "dropped");
    }
  }
  return ops;
}

std::vector<std::string> Planned::Notes() const {
  std::vector<std::string> notes;
  for (const Instruction& instruction : program.instructions) {
    notes.insert(notes.end(), instruction.notes.begin(), instruction.notes.end());
  }
  return notes;
}

}  // namespace kernelwire
