#include "server/device/cuda/cuda_stream.h"

#include <atomic>
#include <chrono>
#include <new>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "kernels/cuda/transfer/zero_copy.h"
#include "server/device/cuda/cuda_calls.h"

namespace kernelwire {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kBlasWorkspaceBytes = cuda::BlasLt::kWorkspaceBytes;
constexpr int64_t kCounterBytes = kStreamCounters * sizeof(uint32_t);
// Beyond this, a copy engine's bandwidth makes up for its latency.
constexpr int64_t kMaxCourierBytes = int64_t{64} << 10;
// Work that fails on the device sends no receipt, so the driver is still asked now and then.
constexpr std::chrono::milliseconds kFailureCheckPeriod(10);

static_assert(Lane::kWordBytes % cuda::kCourierWordBytes == 0);

class CudaLane final : public Lane {
 public:
  CudaLane(int ordinal, const cuda::BlasLt& blas) : ordinal_(ordinal), blas_(blas) {}

  absl::Status Open() {
    EnterCuda(ordinal_);
    cudaStream_t stream = nullptr;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
    stream_.reset(stream);

    void* memory = nullptr;
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaMalloc(&memory, kBlasWorkspaceBytes + kCounterBytes),
                                    "allocating a stream's workspace"));
    memory_.reset(static_cast<std::byte*>(memory));
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaHostAlloc(&memory, sizeof(cuda::Receipt), cudaHostAllocMapped),
                   "allocating a stream's receipt"));
    receipt_.reset(new (memory) cuda::Receipt);

    ABSL_RETURN_IF_ERROR(Fetch(nullptr, nullptr, 0));  // Loads the two kernels.
    ABSL_RETURN_IF_ERROR(Zero(memory_.get() + kBlasWorkspaceBytes, kCounterBytes));
    ABSL_RETURN_IF_ERROR(Deliver(nullptr, nullptr, 0));
    return CudaStatus(cudaStreamSynchronize(stream), "preparing a stream");
  }

  void Start(Work work, Finished finished) override {
    EnterCuda(ordinal_);
    is_delivered().store(0, std::memory_order_relaxed);
    ends_with_receipt_ = false;
    issued_ = work();
    finished_ = std::move(finished);
    next_query_ = Clock::now() + kFailureCheckPeriod;
    awaits_poll_ = true;
  }

  void Poll() override {
    if (!awaits_poll_ || !awaits_poll_.exchange(false)) return;
    const cudaError_t state = Query();
    if (state == cudaErrorNotReady) {
      awaits_poll_ = true;
      return;
    }
    // An error that a stream reports comes from running work, and poisons the whole context.
    absl::Status status =
        state == cudaSuccess ? issued_ : absl::UnavailableError(cudaGetErrorString(state));
    std::exchange(finished_, nullptr)(std::move(status));
  }

  Stream stream() const override {
    Stream stream;
    stream.cuda_stream = stream_.get();
    stream.blas = &blas_;
    stream.blas_workspace = {memory_.get(), kBlasWorkspaceBytes};
    stream.counters = reinterpret_cast<uint32_t*>(memory_.get() + kBlasWorkspaceBytes);
    return stream;
  }

  absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) override {
    return CudaStatus(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, stream_.get()),
                      "copying to the GPU");
  }
  absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) override {
    return CudaStatus(cudaMemcpyAsync(pinned, from, bytes, cudaMemcpyDeviceToHost, stream_.get()),
                      "copying from the GPU");
  }
  absl::Status Zero(std::byte* data, int64_t bytes) override {
    return CudaStatus(cudaMemsetAsync(data, 0, bytes, stream_.get()), "zeroing GPU memory");
  }

  // A courier runs beside a large copy too, empty-handed, to note the time.
  absl::Status Fetch(std::byte* to, const std::byte* pinned, int64_t bytes) override {
    const bool is_small = bytes <= kMaxCourierBytes;
    if (!is_small) ABSL_RETURN_IF_ERROR(CopyToDevice(to, pinned, bytes));
    return CudaStatus(cuda::Fetch(to, pinned, is_small ? static_cast<int>(bytes) : 0,
                                  receipt_.get(), stream_.get()),
                      "fetching inputs");
  }
  absl::Status Deliver(std::byte* pinned, const std::byte* from, int64_t bytes) override {
    const bool is_small = bytes <= kMaxCourierBytes;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cuda::Deliver(pinned, from, is_small ? static_cast<int>(bytes) : 0,
                                 receipt_.get(), stream_.get()),
                   "delivering outputs"));
    ends_with_receipt_ = is_small;
    return is_small ? absl::OkStatus() : CopyToHost(pinned, from, bytes);
  }
  std::chrono::nanoseconds device_time() const override {
    return std::chrono::nanoseconds(receipt_->delivering_ns - receipt_->fetched_ns);
  }

  bool can_record() const override { return true; }

  absl::StatusOr<std::unique_ptr<Recording>> Record(Work work) override {
    // Thread-local, so that other threads may go on allocating and polling.
    absl::Status status =
        CudaStatus(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
                   "beginning a capture");
    cudaGraph_t captured = nullptr;
    if (status.ok()) {
      status = work();
      status.Update(CudaStatus(cudaStreamEndCapture(stream_.get(), &captured), "capturing"));
    }
    const CudaHandle<CUgraph_st, cudaGraphDestroy> owner(captured);
    cudaGraphExec_t graph = nullptr;
    if (status.ok()) status = CudaStatus(cudaGraphInstantiate(&graph, captured), "instantiating");
    const bool ends_with_receipt = std::exchange(ends_with_receipt_, false);
    if (status.ok()) return std::make_unique<Graph>(*this, graph, ends_with_receipt);
    EnterCuda(ordinal_);  // Forgets the error.
    return status;
  }

 private:
  class Graph final : public Recording {
   public:
    Graph(CudaLane& lane, cudaGraphExec_t graph, bool ends_with_receipt)
        : lane_(lane), graph_(graph), ends_with_receipt_(ends_with_receipt) {}

    absl::Status Replay() const override {
      ABSL_RETURN_IF_ERROR(
          CudaStatus(cudaGraphLaunch(graph_.get(), lane_.stream_.get()), "launching a graph"));
      lane_.ends_with_receipt_ = ends_with_receipt_;
      return absl::OkStatus();
    }

   private:
    CudaLane& lane_;
    CudaHandle<CUgraphExec_st, cudaGraphExecDestroy> graph_;
    bool ends_with_receipt_;
  };

  std::atomic_ref<uint32_t> is_delivered() const { return std::atomic_ref(receipt_->is_delivered); }

  // Like cudaStreamQuery, which takes the lock that launches need.
  cudaError_t Query() {
    if (ends_with_receipt_) {
      if (is_delivered().load(std::memory_order_acquire) != 0) return cudaSuccess;
      const Clock::time_point now = Clock::now();
      if (now < next_query_) return cudaErrorNotReady;
      next_query_ = now + kFailureCheckPeriod;
    }
    EnterCuda(ordinal_);
    return cudaStreamQuery(stream_.get());
  }

  const int ordinal_;
  const cuda::BlasLt& blas_;
  CudaHandle<CUstream_st, cudaStreamDestroy> stream_;
  CudaHandle<std::byte, cudaFree> memory_;  // cuBLASLt's workspace, then the counters.
  CudaHandle<cuda::Receipt, cudaFreeHost> receipt_;

  // The thread that clears this flag owns the members below it.
  std::atomic<bool> awaits_poll_ = false;
  absl::Status issued_;
  Finished finished_;
  bool ends_with_receipt_ = false;
  Clock::time_point next_query_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Lane>> OpenCudaLane(int ordinal, const cuda::BlasLt& blas) {
  auto lane = std::make_unique<CudaLane>(ordinal, blas);
  ABSL_RETURN_IF_ERROR(lane->Open());
  return lane;
}

}  // namespace kernelwire
