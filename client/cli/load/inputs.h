#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/arguments.h"
#include "client/cli/signature.h"
#include "graph/ir/host_tensor.h"

namespace kernelwire::cli::load {

// The data of a graph's or a model's inputs: what files and --scalar give, and else random numbers.
class Inputs {
 public:
  // The signature must outlive it.
  static absl::StatusOr<Inputs> Read(const Signature& signature, const Arguments& arguments);

  // The inputs that a call binds: all but constants, and run-time values left at their defaults.
  std::vector<TensorId> ids() const;
  bool IsRandom(TensorId input) const { return ranges_.contains(input); }
  // Those of --size that no input's dims will show the server.
  const std::map<std::string, int64_t>& unsettled_sizes() const { return unsettled_sizes_; }

  // Of an input or an output.
  absl::StatusOr<std::vector<int64_t>> DimsOf(TensorId tensor) const;
  // Laid out by the graph's strides. A random input gets new numbers each time.
  absl::StatusOr<HostTensor> Make(TensorId input, std::mt19937_64& random) const;

 private:
  struct Range {
    double low = 0;
    double high = 0;
  };

  explicit Inputs(const Signature& signature) : signature_(&signature) {}

  void SettleSizes(const std::map<std::string, int64_t>& given_sizes);
  // Of an expression in the named dimensions.
  absl::StatusOr<int64_t> Evaluate(std::string_view text) const;
  absl::StatusOr<Range> ParseRange(std::string_view text, DataType type) const;
  absl::Status AddDefaultRange(TensorId input);

  const Signature* signature_;
  std::map<TensorId, HostTensor> given_;
  std::map<TensorId, Range> ranges_;
  std::map<std::string, int64_t, std::less<>> sizes_;
  std::map<std::string, int64_t> unsettled_sizes_;
};

}  // namespace kernelwire::cli::load
