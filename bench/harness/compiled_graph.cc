// Lets the benchmarks enqueue a compiled plan on PyTorch's stream, so that our kernels and the
// peers' are captured and timed in the same way. compiled_graph.py is the other half.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "graph/ir/data_type.h"
#include "graph/ir/graph.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "server/device/cuda/cuda_device.h"
#include "server/device/mailboxes.h"
#include "server/engine/generate/sampler_graph.h"
#include "server/plan/plan.h"

namespace kernelwire {
namespace {

// A graph at the maxima of its named dimensions.
class CompiledGraph {
 public:
  absl::Status Compile(std::string_view serialized, std::string_view disabled_kernels) {
    v1::Graph proto;
    if (!proto.ParseFromString(serialized)) return absl::InvalidArgumentError("not a graph");
    ABSL_ASSIGN_OR_RETURN(graph_, Graph::Create(proto));
    ABSL_ASSIGN_OR_RETURN(const DeviceInfo device, DescribeCudaDevice(0));
    ABSL_ASSIGN_OR_RETURN(blas_, cuda::BlasLt::Load(device.blas_errata));
    const PlanOptions options{.disabled_kernels =
                                  absl::StrSplit(disabled_kernels, ',', absl::SkipEmpty())};
    ABSL_ASSIGN_OR_RETURN(const auto plan, Plan::Compile(graph_, device, options));
    ABSL_ASSIGN_OR_RETURN(variant_, plan->GetOrPlanVariant(graph_, graph_.symbol_maxima()));
    tensors_.resize(graph_.tensors().size());
    return absl::OkStatus();
  }

  int64_t scratch_bytes() const { return kWorkspaceOffset + variant_->workspace_bytes(); }

  std::string Kernels() const {
    return absl::StrJoin(variant_->choices(), ",",
                         [](std::string* out, const Choice& choice) { *out += choice.kernel; });
  }

  absl::Status Bind(std::string_view name, void* data) {
    const std::optional<TensorId> tensor = graph_.FindTensorByName(name);
    if (!tensor) return absl::NotFoundError(name);
    tensors_[*tensor] = data;
    return absl::OkStatus();
  }

  // `scratch` stands in for a slot of the server's stream pool, and starts out as zeros.
  absl::Status Enqueue(CUstream_st* stream, std::byte* scratch) const {
    return variant_->Enqueue(
        {.tensors = tensors_,
         .sizes = graph_.symbol_maxima(),
         .workspace = scratch + kWorkspaceOffset,
         .launch_context = {
             .fault = reinterpret_cast<DataFault*>(scratch),
             .cuda_stream = stream,
             .blas = blas_.get(),
             .blas_workspace = {scratch + kBlasOffset, cuda::BlasLt::kWorkspaceBytes},
             .counters = reinterpret_cast<uint32_t*>(scratch + kCountersOffset)}});
  }

  // Null for OK. The text lasts until the next call.
  const char* Report(const absl::Status& status) {
    return status.ok() ? nullptr : Keep(status.ToString());
  }
  const char* Keep(std::string text) { return (text_ = std::move(text)).c_str(); }

 private:
  static constexpr int64_t kCountersOffset = 256;
  static constexpr int64_t kBlasOffset = kCountersOffset + kStreamZeroBytes;
  static constexpr int64_t kWorkspaceOffset = kBlasOffset + cuda::BlasLt::kWorkspaceBytes;

  Graph graph_;
  std::unique_ptr<cuda::BlasLt> blas_;
  std::shared_ptr<const Variant> variant_;
  std::vector<void*> tensors_;
  std::string text_;
};

}  // namespace

extern "C" {

void* BenchNew() { return new CompiledGraph; }
void BenchDelete(void* graph) { delete static_cast<CompiledGraph*>(graph); }

const char* BenchCompile(void* handle, const char* bytes, size_t size, const char* disabled) {
  auto& graph = *static_cast<CompiledGraph*>(handle);
  return graph.Report(graph.Compile({bytes, size}, disabled));
}

int64_t BenchScratchBytes(void* handle) {
  return static_cast<CompiledGraph*>(handle)->scratch_bytes();
}

const char* BenchKernels(void* handle) {
  auto& graph = *static_cast<CompiledGraph*>(handle);
  return graph.Keep(graph.Kernels());
}

const char* BenchBind(void* handle, const char* name, void* data) {
  auto& graph = *static_cast<CompiledGraph*>(handle);
  return graph.Report(graph.Bind(name, data));
}

const char* BenchEnqueue(void* handle, CUstream_st* stream, std::byte* scratch) {
  auto& graph = *static_cast<CompiledGraph*>(handle);
  return graph.Report(graph.Enqueue(stream, scratch));
}

// The graph that Generate samples with. The bytes last until the next call.
const char* BenchSamplerGraph(int64_t rows, int64_t vocabulary, v1::DataType logits_type,
                              bool adjusts, bool logprobs, bool top_logprobs, size_t* size) {
  static std::string& bytes = *new std::string;
  const SamplerFeatures features = {
      .adjusts = adjusts, .logprobs = logprobs, .top_logprobs = top_logprobs};
  bytes = SamplerGraph(rows, vocabulary, FromProto(logits_type), features).SerializeAsString();
  *size = bytes.size();
  return bytes.data();
}

}  // extern "C"

}  // namespace kernelwire
