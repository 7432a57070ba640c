#include "server/device/cuda/cuda_stream.h"

#include <atomic>
#include <chrono>
#include <new>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "kernels/cuda/transfer/zero_copy.h"
#include "server/device/cuda/cuda_calls.h"
#include "server/device/mailboxes.h"

namespace kernelwire {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kBlasWorkspaceBytes = cuda::BlasLt::kWorkspaceBytes;
// Beyond this, a copy engine's bandwidth makes up for its latency.
constexpr int64_t kMaxZeroCopyBytes = int64_t{64} << 10;
// Work that fails on the device signals no completion, so the driver is still asked now and then.
constexpr std::chrono::milliseconds kFailureCheckPeriod(10);

static_assert(Stream::kWordBytes % cuda::kZeroCopyWordBytes == 0);

using StreamHandle = CudaHandle<CUstream_st, cudaStreamDestroy>;

absl::Status CreateStream(int priority, StreamHandle& handle) {
  cudaStream_t stream = nullptr;
  const cudaError_t error = cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority);
  handle.reset(stream);
  return CudaStatus(error, "creating a stream");
}

class CudaStream final : public Stream {
 public:
  CudaStream(int ordinal, const cuda::BlasLt& blas) : ordinal_(ordinal), blas_(blas) {}

  absl::Status Open() {
    EnterCuda(ordinal_);
    int least_priority = 0;
    int greatest_priority = 0;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaDeviceGetStreamPriorityRange(&least_priority, &greatest_priority),
                   "asking for stream priorities"));
    ABSL_RETURN_IF_ERROR(CreateStream(least_priority, ordinary_stream_));
    ABSL_RETURN_IF_ERROR(CreateStream(greatest_priority, urgent_stream_));
    stream_ = ordinary_stream_.get();
    cudaEvent_t event = nullptr;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event"));
    lead_.reset(event);

    void* memory = nullptr;
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaMalloc(&memory, kBlasWorkspaceBytes + kStreamZeroBytes),
                                    "allocating a stream's workspace"));
    memory_.reset(static_cast<std::byte*>(memory));
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaHostAlloc(&memory, sizeof(cuda::Completion), cudaHostAllocMapped),
                   "allocating a stream's completion flag"));
    completion_.reset(new (memory) cuda::Completion);

    ABSL_RETURN_IF_ERROR(Fetch(nullptr, nullptr, 0));  // Loads the two kernels.
    ABSL_RETURN_IF_ERROR(Zero(memory_.get() + kBlasWorkspaceBytes, kStreamZeroBytes));
    ABSL_RETURN_IF_ERROR(Deliver(nullptr, nullptr, 0));
    return CudaStatus(cudaStreamSynchronize(stream_), "preparing a stream");
  }

  void Start(Work work, Finished finished) override {
    EnterCuda(ordinal_);
    is_delivered().store(0, std::memory_order_relaxed);
    signals_completion_ = false;
    issued_ = work();
    finished_ = std::move(finished);
    next_query_ = Clock::now() + kFailureCheckPeriod;
    awaits_poll_ = true;
  }

  // A stream's priority is fixed, so there are two. A graph takes that of the one it is launched
  // on.
  void set_urgent(bool is_urgent) override {
    stream_ = (is_urgent ? urgent_stream_ : ordinary_stream_).get();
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

  LaunchContext launch_context() const override {
    LaunchContext launch_context;
    launch_context.cuda_stream = stream_;
    launch_context.blas = &blas_;
    launch_context.blas_workspace = {memory_.get(), kBlasWorkspaceBytes};
    launch_context.counters = reinterpret_cast<uint32_t*>(memory_.get() + kBlasWorkspaceBytes);
    return launch_context;
  }

  absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) override {
    return CudaStatus(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, stream_),
                      "copying to the GPU");
  }
  absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) override {
    return CudaStatus(cudaMemcpyAsync(pinned, from, bytes, cudaMemcpyDeviceToHost, stream_),
                      "copying from the GPU");
  }
  absl::Status Zero(std::byte* data, int64_t bytes) override {
    return CudaStatus(cudaMemsetAsync(data, 0, bytes, stream_), "zeroing GPU memory");
  }

  // A large input goes by cudaMemcpyAsync. The kernel then copies nothing, but still notes the
  // time.
  absl::Status Fetch(std::byte* to, const std::byte* pinned, int64_t bytes) override {
    const bool is_small = bytes <= kMaxZeroCopyBytes;
    if (!is_small) ABSL_RETURN_IF_ERROR(CopyToDevice(to, pinned, bytes));
    return CudaStatus(
        cuda::Fetch(to, pinned, is_small ? static_cast<int>(bytes) : 0, completion_.get(), stream_),
        "fetching inputs");
  }
  absl::Status Deliver(std::byte* pinned, const std::byte* from, int64_t bytes) override {
    const bool is_small = bytes <= kMaxZeroCopyBytes;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cuda::Deliver(pinned, from, is_small ? static_cast<int>(bytes) : 0,
                                 completion_.get(), stream_),
                   "delivering outputs"));
    signals_completion_ = is_small;
    return is_small ? absl::OkStatus() : CopyToHost(pinned, from, bytes);
  }
  std::chrono::nanoseconds device_time() const override {
    return std::chrono::nanoseconds(completion_->delivering_ns - completion_->fetched_ns);
  }

  bool can_follow() const override { return true; }
  absl::Status Lead() override {
    return CudaStatus(cudaEventRecord(lead_.get(), stream_), "recording an event");
  }
  absl::Status Follow(const Stream& leader) override {
    cudaEvent_t event = static_cast<const CudaStream&>(leader).lead_.get();
    return CudaStatus(cudaStreamWaitEvent(stream_, event), "waiting for an event");
  }

  bool can_capture() const override { return true; }

  absl::StatusOr<std::unique_ptr<CapturedGraph>> Capture(Work work) override {
    // Thread-local, so that other threads may go on allocating and polling.
    absl::Status status = CudaStatus(
        cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "beginning a capture");
    cudaGraph_t captured = nullptr;
    if (status.ok()) {
      status = work();
      status.Update(CudaStatus(cudaStreamEndCapture(stream_, &captured), "capturing"));
    }
    const CudaHandle<CUgraph_st, cudaGraphDestroy> owner(captured);
    cudaGraphExec_t graph = nullptr;
    if (status.ok()) status = CudaStatus(cudaGraphInstantiate(&graph, captured), "instantiating");
    const bool signals_completion = std::exchange(signals_completion_, false);
    if (status.ok()) return std::make_unique<Graph>(*this, graph, signals_completion);
    EnterCuda(ordinal_);  // Forgets the error.
    return status;
  }

 private:
  class Graph final : public CapturedGraph {
   public:
    Graph(CudaStream& stream, cudaGraphExec_t graph, bool signals_completion)
        : stream_(stream), graph_(graph), signals_completion_(signals_completion) {}

    absl::Status Replay() const override {
      ABSL_RETURN_IF_ERROR(
          CudaStatus(cudaGraphLaunch(graph_.get(), stream_.stream_), "launching a graph"));
      stream_.signals_completion_ = signals_completion_;
      return absl::OkStatus();
    }

   private:
    CudaStream& stream_;
    CudaHandle<CUgraphExec_st, cudaGraphExecDestroy> graph_;
    bool signals_completion_;
  };

  std::atomic_ref<uint32_t> is_delivered() const {
    return std::atomic_ref(completion_->is_delivered);
  }

  // Like cudaStreamQuery, but mostly reads the completion flag, since the driver call takes the
  // lock that launches need.
  cudaError_t Query() {
    if (signals_completion_) {
      if (is_delivered().load(std::memory_order_acquire) != 0) return cudaSuccess;
      const Clock::time_point now = Clock::now();
      if (now < next_query_) return cudaErrorNotReady;
      next_query_ = now + kFailureCheckPeriod;
    }
    EnterCuda(ordinal_);
    return cudaStreamQuery(stream_);
  }

  const int ordinal_;
  const cuda::BlasLt& blas_;
  StreamHandle ordinary_stream_;
  StreamHandle urgent_stream_;
  cudaStream_t stream_ = nullptr;  // Whichever of them the current work is on.
  CudaHandle<CUevent_st, cudaEventDestroy> lead_;
  CudaHandle<std::byte, cudaFree> memory_;  // cuBLASLt's workspace, counters and mailboxes.
  CudaHandle<cuda::Completion, cudaFreeHost> completion_;

  // The thread that clears this flag owns the members below it.
  std::atomic<bool> awaits_poll_ = false;
  absl::Status issued_;
  Finished finished_;
  bool signals_completion_ = false;
  Clock::time_point next_query_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> OpenCudaStream(int ordinal, const cuda::BlasLt& blas) {
  auto stream = std::make_unique<CudaStream>(ordinal, blas);
  ABSL_RETURN_IF_ERROR(stream->Open());
  return stream;
}

}  // namespace kernelwire
