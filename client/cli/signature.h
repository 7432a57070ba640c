#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/ir/graph.h"
#include "graph/ir/host_tensor.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::cli {

// The tensors that a call binds: those of a graph, or those that a server lists for a saved model.
class Signature {
 public:
  // Keeps the graph's ids.
  explicit Signature(const Graph& graph);
  explicit Signature(const v1::CompileResponse& compiled);

  std::span<const TensorId> inputs() const { return inputs_; }
  std::span<const TensorId> outputs() const { return outputs_; }
  // The inputs that a call changes.
  std::span<const TensorId> updated() const { return updated_; }
  // With its type and dims resolved.
  const v1::Tensor& descriptor(TensorId tensor) const { return descriptors_.at(tensor); }

 private:
  std::vector<TensorId> inputs_;
  std::vector<TensorId> outputs_;
  std::vector<TensorId> updated_;
  std::map<TensorId, v1::Tensor> descriptors_;
};

// On the command line, a tensor goes by its name, or by its uid.
std::string NameOf(const Signature& signature, TensorId tensor);
// "x, w".
std::string NamesOf(const Signature& signature, std::span<const TensorId> tensors);

std::optional<TensorId> FindAmong(const Signature& signature, std::span<const TensorId> tensors,
                                  std::string_view name);

struct NamedFile {
  std::optional<TensorId> tensor;
  std::filesystem::path path;
};

// Reads [NAME=]FILE, where NAME is among `tensors`. FILE may hold = itself.
absl::StatusOr<NamedFile> ParseNamedFile(const Signature& signature,
                                         std::span<const TensorId> tensors,
                                         std::string_view argument);

// A row-major tensor with its bytes laid out by the descriptor's strides.
absl::StatusOr<HostTensor> LayOut(HostTensor tensor, const v1::Tensor& descriptor);

}  // namespace kernelwire::cli
