#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/graph.h"
#include "kernelwire/v1/graph.pb.h"
#include "server/plan/ir/program.h"

namespace kernelwire {

// Writes float32 graphs tersely. Tensors go by uid, and `fields` are in Protobuf's text format.
class Sketch {
 public:
  Sketch();

  int64_t Input(const std::vector<int64_t>& dims, std::string_view fields = "");
  // Adds a node in whose text `$` stands for its new, virtual output.
  int64_t Node(std::string_view fields);
  int64_t Set(int64_t uid, std::string_view fields);
  int64_t Output(int64_t uid);

  int64_t Matmul(int64_t a, int64_t b);
  // The mode without its prefix: "ADD".
  int64_t Pointwise(std::string_view mode, const std::vector<int64_t>& inputs,
                    std::string_view fields = "");
  // "reshape", "transpose", "slice" or "broadcast".
  int64_t View(std::string_view op, int64_t input, std::string_view fields);
  // Takes the position from an input of its own.
  int64_t Append(int64_t cache, int64_t values);

  v1::Graph& proto() { return proto_; }
  v1::Node& last_node() { return *proto_.mutable_nodes()->rbegin(); }
  // The graph must be valid.
  Graph Build() const;

 private:
  v1::Graph proto_;
};

// A graph and its program, after the passes that do not depend on the device.
struct Planned {
  explicit Planned(const Sketch& sketch, bool fuse = true);

  ValueId id(int64_t uid) const;
  const Value& value(int64_t uid) const { return program.values[id(uid)]; }
  bool ShareStorage(int64_t uid, int64_t other_uid) const;
  // The op of each instruction, or "view" or "dropped".
  std::vector<std::string> Ops() const;
  std::vector<std::string> Notes() const;

  Graph graph;
  Program program;
};

}  // namespace kernelwire
