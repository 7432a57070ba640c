#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "client/cpp/host_tensor.h"
#include "client/cpp/language_model.h"
#include "client/cpp/options.h"
#include "client/cpp/plan.h"
#include "client/cpp/resident_tensor.h"
#include "client/cpp/stream.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

// A connection to one server. Thread-safe; copies share the connection.
//
// Resident tensors belong to a lease, which is opened when it is first needed, renewed in the
// background, and closed once the client and all that was made from it are destroyed, or when the
// program exits.
//
// One thread's calls on a resident tensor take effect in the order in which it made them, whether
// they are reads, writes, unary calls or calls on streams.
//
// In a child of fork() whose parent had connected, every call fails with FAILED_PRECONDITION, and
// destructors leave the parent's tensors alone.
//
// An error has the server's code and message, and FaultsOf(status) gives its reasons and fields.
// A call is repeated if the server refused it for the moment. If it may have run, it is repeated
// only if it uses no resident tensor, or only downloads one.
class Client {
 public:
  // `address` is HOST:PORT. UNAVAILABLE if no server answers there, and UNAUTHENTICATED with the
  // reason TLS_HANDSHAKE_FAILED if the TLS settings do not suit it.
  static absl::StatusOr<Client> Connect(std::string_view address,
                                        const ClientOptions& options = {});

  // The explanation is for `dim_sizes`, and for the maxima of the other named dimensions.
  absl::StatusOr<Plan> Compile(v1::Graph graph,
                               const std::map<std::string, int64_t>& dim_sizes = {}) const;
  // A saved model that the server has loaded. Its weights are bound already.
  absl::StatusOr<Plan> GetModel(std::string_view name,
                                const std::map<std::string, int64_t>& dim_sizes = {}) const;

  // A saved language model that the server has loaded.
  absl::StatusOr<LanguageModel> GetLanguageModel(std::string_view name) const;
  // Makes a language model of a step graph and all its weights, which are resident tensors that it
  // does not own. The server frees it, with its cache, when its last copy is destroyed.
  absl::StatusOr<LanguageModel> BindLanguageModel(v1::Graph graph, v1::Generation roles,
                                                  const Bindings& weights) const;

  // What was saved with a model for its callers, such as a tokenizer, by file name.
  absl::StatusOr<std::map<std::string, std::string>> GetModelFiles(std::string_view name) const;
  // For the server's --model_admins. `name` is a folder in its --model_dir, and loading replaces a
  // model of that name. Calls in progress finish.
  absl::Status LoadModel(std::string_view name) const;
  absl::Status UnloadModel(std::string_view name) const;

  // Takes a contiguous row-major tensor of any size. A failed upload leaves no tensor behind.
  absl::StatusOr<ResidentTensor> Upload(const HostTensor& tensor) const;
  // Makes a tensor of zeros.
  absl::StatusOr<ResidentTensor> Allocate(DataType type, const std::vector<int64_t>& dims) const;

  absl::StatusOr<Stream> OpenStream() const;

  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo() const;

 private:
  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace kernelwire::client
