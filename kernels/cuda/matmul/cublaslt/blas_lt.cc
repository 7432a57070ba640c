#include "kernels/cuda/matmul/cublaslt/blas_lt.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace kernelwire::cuda {
namespace {

constexpr std::string_view kLibrary = "libcublasLt.so.13";

// Some of cuBLASLt's kernels put the batch in a grid dimension that has this limit.
constexpr int64_t kMaxBatchPerLaunch = 65'535;

// One query to cuBLASLt's heuristics. The first nearly always finds a kernel. The last rules out
// split-K and the kernels that load through TMA, which have most of the errata.
struct Search {
  int candidates;
  bool uses_workspace;
  uint32_t max_alignment_bytes;
};
constexpr int kMaxCandidates = 16;
constexpr std::array<Search, 4> kSearches = {{{1, true, 256},
                                              {kMaxCandidates, true, 256},
                                              {kMaxCandidates, false, 256},
                                              {kMaxCandidates, false, 8}}};

// The library is never closed, since CUDA holds on to its modules.
absl::StatusOr<void*> OpenLibrary() {
  std::string errors;
  for (const char* folder : {"", KERNELWIRE_CUDA_LIBRARY_DIR "/", "/usr/local/cuda/lib64/"}) {
    if (void* library = dlopen(absl::StrCat(folder, kLibrary).c_str(), RTLD_NOW)) return library;
    absl::StrAppend(&errors, "\n  ", dlerror());  // NOLINT(concurrency-mt-unsafe): per thread.
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the CUDA device needs ", kLibrary,
                   ": install the server wheel's [cuda] extra, or add cuBLAS 13's folder to "
                   "LD_LIBRARY_PATH",
                   errors));
}

template <typename Function>
absl::Status Resolve(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function != nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(kLibrary, " lacks ", name));
}

absl::Status WarmUpStatus(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("warming up cuBLASLt: ", cudaGetErrorString(error)));
}

// What the first element of every matrix in the batch is aligned to, up to `most` bytes.
uint32_t AlignmentBytes(const BlasMatrix& matrix, uint32_t most) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(matrix.data) | BytesOf(matrix.type, matrix.batch_stride) | most;
  return 1U << std::countr_zero(bits);
}

// cuBLASLt's C, which it scales by beta and adds. Its D is our c.
BlasMatrix AddendOf(const BlasProblem& problem) {
  BlasMatrix addend = problem.c;
  if (problem.addend != nullptr) addend.data = problem.addend;
  return addend;
}

std::pair<cublasComputeType_t, cudaDataType_t> ComputeAndScaleTypes(const BlasProblem& problem) {
  if (problem.a.type == DataType::kFloat64) return {CUBLAS_COMPUTE_64F, CUDA_R_64F};
  if (problem.a.type == DataType::kInt8) return {CUBLAS_COMPUTE_32I, CUDA_R_32I};
  return {problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F};
}

const void* One(cudaDataType_t scale_type) {
  static constexpr float kFloat = 1;
  static constexpr double kDouble = 1;
  static constexpr int32_t kInteger = 1;
  if (scale_type == CUDA_R_64F) return &kDouble;
  if (scale_type == CUDA_R_32I) return &kInteger;
  return &kFloat;
}

cublasLtEpilogue_t EpilogueOf(const BlasProblem& problem) {
  const bool bias = problem.bias != nullptr;
  switch (problem.activation) {
    case Activation::kRelu:
      return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case Activation::kGeluTanh:
      return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default:
      return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

int32_t ScaleModeOf(BlasScaling scaling) {
  switch (scaling) {
    case BlasScaling::kLines:
      return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    case BlasScaling::kRuns:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    case BlasScaling::kSquares:
      return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    case BlasScaling::kTensor:
      break;
  }
  return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
}

}  // namespace

absl::StatusOr<cudaDataType_t> BlasTypeOf(DataType type) {
  switch (type) {
    case DataType::kFloat32:
      return CUDA_R_32F;
    case DataType::kFloat16:
      return CUDA_R_16F;
    case DataType::kBFloat16:
      return CUDA_R_16BF;
    case DataType::kFloat64:
      return CUDA_R_64F;
    case DataType::kInt32:
      return CUDA_R_32I;
    case DataType::kInt8:
      return CUDA_R_8I;
    case DataType::kFp8E4M3:
      return CUDA_R_8F_E4M3;
    case DataType::kFp8E5M2:
      return CUDA_R_8F_E5M2;
    default:
      return absl::InvalidArgumentError(absl::StrCat("cuBLASLt has no type for ", type));
  }
}

// The library's entry points, and the descriptors that they build in the caller's memory.
struct BlasLt::Api {
  absl::Status Bind(void* library) {
    absl::Status status = Resolve(library, "cublasLtCreate", create);
    status.Update(Resolve(library, "cublasLtDestroy", destroy));
    status.Update(Resolve(library, "cublasLtGetVersion", version));
    status.Update(Resolve(library, "cublasLtGetStatusString", status_string));
    status.Update(Resolve(library, "cublasLtMatrixLayoutInit_internal", init_layout));
    status.Update(Resolve(library, "cublasLtMatrixLayoutSetAttribute", set_layout));
    status.Update(Resolve(library, "cublasLtMatmulDescInit_internal", init_operation));
    status.Update(Resolve(library, "cublasLtMatmulDescSetAttribute", set_operation));
    status.Update(Resolve(library, "cublasLtMatmulPreferenceInit_internal", init_preference));
    status.Update(Resolve(library, "cublasLtMatmulPreferenceSetAttribute", set_preference));
    status.Update(Resolve(library, "cublasLtMatmulAlgoGetHeuristic", heuristic));
    status.Update(Resolve(library, "cublasLtMatmulAlgoConfigGetAttribute", get_algorithm));
    status.Update(Resolve(library, "cublasLtMatmul", matmul));
    return status;
  }

  absl::Status Check(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
    return {status == CUBLAS_STATUS_NOT_SUPPORTED ? absl::StatusCode::kUnimplemented
                                                  : absl::StatusCode::kInternal,
            absl::StrCat("cuBLASLt: ", status_string(status))};
  }

  absl::Status Describe(const BlasMatrix& matrix, int64_t rows, int64_t columns, int64_t batch,
                        cublasLtMatrixLayoutOpaque_t& layout) const {
    ABSL_ASSIGN_OR_RETURN(const cudaDataType_t type, BlasTypeOf(matrix.type));
    if (!matrix.column_major) std::swap(rows, columns);
    if (std::max({rows, columns, matrix.leading}) > INT32_MAX) {
      return absl::UnimplementedError("cuBLASLt takes sizes and strides below 2^31");
    }
    absl::Status status =
        Check(init_layout(&layout, sizeof(layout), type, rows, columns, matrix.leading));
    const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      status.Update(Check(set_layout(&layout, attribute, &value, sizeof(value))));
    };
    if (batch > 1) {
      set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
      set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
    }
    return status;
  }

  absl::Status Describe(const BlasProblem& problem, BlasScalings scalings,
                        cublasLtMatmulDescOpaque_t& operation) const {
    const auto [compute_type, scale_type] = ComputeAndScaleTypes(problem);
    absl::Status status =
        Check(init_operation(&operation, sizeof(operation), compute_type, scale_type));
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      status.Update(Check(set_operation(&operation, attribute, &value, sizeof(value))));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, problem.a.column_major ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, problem.b.column_major ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(problem));
    if (problem.bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, problem.bias);
    if (problem.a.scale != nullptr) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, problem.a.scale);
    if (problem.b.scale != nullptr) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, problem.b.scale);
    if (scalings.a != BlasScaling::kTensor) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, ScaleModeOf(scalings.a));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, ScaleModeOf(scalings.b));
    }
    return status;
  }

  absl::Status Describe(const BlasProblem& problem, const Search& search, uint64_t workspace_bytes,
                        cublasLtMatmulPreferenceOpaque_t& preference) const {
    absl::Status status = Check(init_preference(&preference, sizeof(preference)));
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      status.Update(Check(set_preference(&preference, attribute, &value, sizeof(value))));
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, search.uses_workspace ? workspace_bytes : 0);
    // The other split-K schemes round partial accumulators to the output's type.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    const uint32_t most = search.max_alignment_bytes;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentBytes(problem.a, most));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentBytes(problem.b, most));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentBytes(AddendOf(problem), most));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentBytes(problem.c, most));
    return status;
  }

  absl::StatusOr<BlasAlgorithm> Identify(const cublasLtMatmulAlgo_t& algo) const {
    const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, int32_t& value) {
      size_t written = 0;
      return Check(get_algorithm(&algo, attribute, &value, sizeof(value), &written));
    };
    BlasAlgorithm algorithm;
    ABSL_RETURN_IF_ERROR(get(CUBLASLT_ALGO_CONFIG_ID, algorithm.id));
    ABSL_RETURN_IF_ERROR(get(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, algorithm.k_splits));
    return algorithm;
  }

  decltype(cublasLtCreate)* create = nullptr;
  decltype(cublasLtDestroy)* destroy = nullptr;
  decltype(cublasLtGetVersion)* version = nullptr;
  decltype(cublasLtGetStatusString)* status_string = nullptr;
  decltype(cublasLtMatrixLayoutInit_internal)* init_layout = nullptr;
  decltype(cublasLtMatrixLayoutSetAttribute)* set_layout = nullptr;
  decltype(cublasLtMatmulDescInit_internal)* init_operation = nullptr;
  decltype(cublasLtMatmulDescSetAttribute)* set_operation = nullptr;
  decltype(cublasLtMatmulPreferenceInit_internal)* init_preference = nullptr;
  decltype(cublasLtMatmulPreferenceSetAttribute)* set_preference = nullptr;
  decltype(cublasLtMatmulAlgoGetHeuristic)* heuristic = nullptr;
  decltype(cublasLtMatmulAlgoConfigGetAttribute)* get_algorithm = nullptr;
  decltype(cublasLtMatmul)* matmul = nullptr;
};

absl::Status BlasLt::CheckInstalled() { return OpenLibrary().status(); }

absl::StatusOr<std::unique_ptr<BlasLt>> BlasLt::Load(BlasErrata errata) {
  ABSL_ASSIGN_OR_RETURN(void* library, OpenLibrary());
  auto api = std::make_unique<Api>();
  ABSL_RETURN_IF_ERROR(api->Bind(library));
  errata.version = static_cast<int>(api->version());
  std::unique_ptr<BlasLt> blas(new BlasLt(std::move(api), errata));
  ABSL_RETURN_IF_ERROR(blas->api_->Check(blas->api_->create(&blas->handle_)));
  ABSL_RETURN_IF_ERROR(blas->WarmUp());
  return blas;
}

BlasLt::BlasLt(std::unique_ptr<const Api> api, const BlasErrata& errata)
    : api_(std::move(api)), errata_(errata) {}

BlasLt::~BlasLt() {
  if (handle_ != nullptr) api_->destroy(handle_);
}

// The first product of each type loads modules and tables, which no call should wait for.
absl::Status BlasLt::WarmUp() const {
  constexpr int64_t kSize = 256;
  constexpr size_t kMatrixBytes = kSize * kSize * sizeof(float);
  void* memory = nullptr;
  ABSL_RETURN_IF_ERROR(WarmUpStatus(cudaMalloc(&memory, 2 * kMatrixBytes)));
  const std::unique_ptr<void, decltype(&cudaFree)> owner(memory, cudaFree);
  ABSL_RETURN_IF_ERROR(WarmUpStatus(cudaMemset(memory, 0, kMatrixBytes)));
  for (const DataType type : {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16}) {
    const BlasMatrix zeros = {.data = memory, .type = type, .leading = kSize};
    BlasProblem problem = {.m = kSize, .n = kSize, .k = kSize, .a = zeros, .b = zeros, .c = zeros};
    problem.c.data = static_cast<std::byte*>(memory) + kMatrixBytes;
    ABSL_RETURN_IF_ERROR(Multiply(problem, {}, nullptr));
  }
  return WarmUpStatus(cudaStreamSynchronize(nullptr));
}

absl::Status BlasLt::Multiply(const BlasProblem& problem, std::span<std::byte> workspace,
                              cudaStream_t stream) const {
  return LaunchInParts(problem.c.column_major ? problem : Transposed(problem), workspace, stream);
}

absl::Status BlasLt::Multiply(const BlasProblem& problem, BlasScalings scalings,
                              std::span<std::byte> workspace, cudaStream_t stream) const {
  return Launch(Transposed(problem), {.a = scalings.b, .b = scalings.a}, workspace, stream);
}

// From here on c is column-major, the only layout that cuBLASLt's epilogues work on. A problem that
// it refuses as a whole, such as a batch of int8 before 13.2, it may accept in parts.
absl::Status BlasLt::LaunchInParts(const BlasProblem& problem, std::span<std::byte> workspace,
                                   cudaStream_t stream) const {
  absl::Status whole = Launch(problem, {}, workspace, stream);
  const auto halves = absl::IsUnimplemented(whole) ? Halves(problem) : std::nullopt;
  if (!halves) return whole;
  for (const BlasProblem& half : *halves)
    ABSL_RETURN_IF_ERROR(LaunchInParts(half, workspace, stream));
  return absl::OkStatus();
}

absl::Status BlasLt::Launch(const BlasProblem& problem, BlasScalings scalings,
                            std::span<std::byte> workspace, cudaStream_t stream) const {
  if (problem.batch > kMaxBatchPerLaunch) return api_->Check(CUBLAS_STATUS_NOT_SUPPORTED);
  if (const auto erratum = errata_.Against(problem)) return absl::UnimplementedError(*erratum);

  cublasLtMatrixLayoutOpaque_t a{};
  cublasLtMatrixLayoutOpaque_t b{};
  cublasLtMatrixLayoutOpaque_t c{};
  cublasLtMatmulDescOpaque_t operation{};
  ABSL_RETURN_IF_ERROR(api_->Describe(problem.a, problem.m, problem.k, problem.batch, a));
  ABSL_RETURN_IF_ERROR(api_->Describe(problem.b, problem.k, problem.n, problem.batch, b));
  ABSL_RETURN_IF_ERROR(api_->Describe(problem.c, problem.m, problem.n, problem.batch, c));
  ABSL_RETURN_IF_ERROR(api_->Describe(problem, scalings, operation));

  for (const Search& search : kSearches) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    ABSL_RETURN_IF_ERROR(api_->Describe(problem, search, workspace.size(), preference));
    std::array<cublasLtMatmulHeuristicResult_t, kMaxCandidates> candidates;
    int found = 0;
    const absl::Status asked =
        api_->Check(api_->heuristic(handle_, &operation, &a, &b, &c, &c, &preference,
                                    search.candidates, candidates.data(), &found));
    if (absl::IsUnimplemented(asked)) continue;
    ABSL_RETURN_IF_ERROR(asked);

    for (const cublasLtMatmulHeuristicResult_t& candidate : std::span(candidates).first(found)) {
      ABSL_ASSIGN_OR_RETURN(const BlasAlgorithm algorithm, api_->Identify(candidate.algo));
      if (errata_.Against(problem, algorithm)) continue;
      constexpr int64_t kZero = 0;  // In every scale type.
      const void* one = One(ComputeAndScaleTypes(problem).second);
      const void* beta = problem.addend != nullptr ? one : &kZero;
      absl::Status launched =
          api_->Check(api_->matmul(handle_, &operation, one, problem.a.data, &a, problem.b.data, &b,
                                   beta, AddendOf(problem).data, &c, problem.c.data, &c,
                                   &candidate.algo, workspace.data(), workspace.size(), stream));
      if (!absl::IsUnimplemented(launched)) return launched;
    }
  }
  return api_->Check(CUBLAS_STATUS_NOT_SUPPORTED);
}

}  // namespace kernelwire::cuda
