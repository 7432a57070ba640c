#pragma once

#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "google/protobuf/text_format.h"
#include "graph/ir/graph.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// Reads a message in Protobuf's text format, which must be well-formed.
template <typename Message>
Message ParseText(std::string_view text) {
  Message message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// A graph whose I/O, intermediate and compute types are float32 unless `text` gives them.
inline v1::Graph ParseGraphProto(std::string_view text) {
  v1::Graph graph;
  graph.set_io_data_type(v1::DATA_TYPE_FLOAT32);
  graph.set_intermediate_data_type(v1::DATA_TYPE_FLOAT32);
  graph.set_compute_data_type(v1::DATA_TYPE_FLOAT32);
  graph.MergeFrom(ParseText<v1::Graph>(text));
  return graph;
}

// The same, validated. It must be valid.
inline Graph ParseGraph(std::string_view text) {
  absl::StatusOr<Graph> graph = Graph::Create(ParseGraphProto(text));
  CHECK_OK(graph.status());
  return *std::move(graph);
}

}  // namespace kernelwire
