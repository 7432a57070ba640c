#include "server/engine/execution/execution.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/element.h"
#include "graph/ir/data_type.h"
#include "graph/ir/fresh_seed.h"
#include "graph/validate/fault.h"
#include "kernels/common/data_fault.h"
#include "server/engine/admission/limits.h"
#include "server/engine/execution/random_seed.h"
#include "server/engine/plans/plan_store.h"
#include "server/plan/data_fault.h"

namespace kernelwire {
namespace {

constexpr int64_t kStatusBytes = sizeof(DataFault);
static_assert(kStatusBytes % Stream::kWordBytes == 0);

// A launch takes a few microseconds, and blocks while its stream's queue of about a thousand is
// full.
constexpr int64_t kMaxQuickLaunches = 64;

}  // namespace

Execution::Execution(NamedPlan named, std::shared_ptr<const BoundPlan> bound,
                     v1::ExecuteRequest request, const Context& context)
    : named_(std::move(named)),
      bound_(std::move(bound)),
      request_(std::move(request)),
      context_(context),
      bindings_(bound_ ? Bindings::Extending(bound_->fixed()) : Bindings(graph())) {}

Execution::~Execution() {
  bindings_.CountWrites();
  if (bound_) bound_->fixed().CountWrites();
}

absl::Status Execution::Bind(Bindings::FindResident find, int64_t max_message_bytes) {
  ABSL_RETURN_IF_ERROR(SetSizes(request_.dim_sizes(), bindings_.sizes()));
  std::vector<BindingSite> inline_sites;
  for (int index = 0; index < request_.bindings_size(); ++index) {
    const v1::Binding& binding = request_.bindings(index);
    ABSL_ASSIGN_OR_RETURN(const BindingSite site, bindings_.Add(binding, index, find));
    if (binding.has_resident()) continue;
    ABSL_RETURN_IF_ERROR(ObserveInline(site, binding));
    inline_sites.push_back(site);
  }
  ABSL_RETURN_IF_ERROR(CheckInputsAreBound());
  ABSL_ASSIGN_OR_RETURN(sizes_, bindings_.sizes().Solve());
  return LayOut(inline_sites, max_message_bytes);
}

absl::Status Execution::ObserveInline(const BindingSite& site, const v1::Binding& binding) {
  const TensorInfo& info = graph().tensors()[site.tensor];
  if (binding.has_scalar()) {
    if (info.is_runtime_value) return absl::OkStatus();
    return site.Refuse(Reason::kInvalidBinding, "scalar",
                       "is not a run-time value; send data, or set is_runtime_value in the graph");
  }
  const v1::TensorData& data = binding.data();
  if (data.data_type() != v1::DATA_TYPE_UNSPECIFIED && FromProto(data.data_type()) != info.type) {
    const std::string given =
        v1::DataType_IsValid(data.data_type())
            ? absl::StrCat(FromProto(data.data_type()))
            : absl::StrCat("the unknown type ", static_cast<int>(data.data_type()));
    return site.Refuse(Reason::kTypeMismatch, "data.data_type",
                       absl::StrFormat("is %v in the graph, but the data is %s", info.type, given));
  }
  if (data.dims().empty()) return absl::OkStatus();
  return bindings_.sizes().Observe(site.tensor, data.dims(), site.Field("data.dims"));
}

absl::Status Execution::CheckInputsAreBound() const {
  std::vector<Fault> faults;
  for (const TensorId tensor : open_inputs()) {
    if (bindings_.is_bound(tensor) || graph().tensors()[tensor].value_code) continue;
    faults.push_back(
        {Reason::kInvalidBinding, "bindings",
         absl::StrCat("bindings: input ", graph().TensorLabel(tensor), " is missing")});
  }
  return ToStatus(faults);
}

absl::Status Execution::LayOut(std::span<const BindingSite> sites, int64_t max_message_bytes) {
  const auto too_large = [&](const Staged& staged, std::string_view message) {
    return RefuseAtLimit(Reason::kLimitExceeded,
                         absl::StrCat(graph().TensorLabel(staged.tensor), " does not fit in the ",
                                      message, ", so bind it to a resident tensor"),
                         "max_message_bytes", max_message_bytes);
  };
  const auto place = [this](Staged& staged) {
    const bool is_scalar = staged.layout.elements() == 1;
    staged.offset_bytes =
        RoundUp(staging_bytes_, is_scalar ? RequiredAlignment(Info(staged)) : kMemoryAlignment);
    staging_bytes_ = staged.offset_bytes + staged.layout.size_bytes();
  };
  const auto staged = [this](TensorId tensor, int binding) {
    return Staged{tensor, binding, InlineTensor(graph().tensors()[tensor], sizes_)};
  };

  for (const BindingSite& site : sites) {
    Staged& input = inputs_.emplace_back(staged(site.tensor, site.index));
    if (const v1::Binding& binding = request_.bindings(site.index); binding.has_data()) {
      ABSL_RETURN_IF_ERROR(input.layout.CheckCount(site, binding.data()));
    }
    // A few numbers can stand for much more, between wide strides.
    if (input.layout.size_bytes() > max_message_bytes) return too_large(input, "request");
    place(input);
  }
  for (const TensorId tensor : open_inputs()) {
    if (!bindings_.is_bound(tensor)) place(inputs_.emplace_back(staged(tensor, kUnbound)));
  }

  status_offset_bytes_ = RoundUp(staging_bytes_, Stream::kWordBytes);
  staging_bytes_ = status_offset_bytes_ + kStatusBytes;

  for (const TensorId tensor : open_outputs()) {
    if (bindings_.is_bound(tensor)) continue;
    Staged& output = outputs_.emplace_back(staged(tensor, kUnbound));
    const int64_t room = max_message_bytes - reply_bytes_;
    const int64_t numbers = request_.outputs_as_numbers() ? output.layout.elements() : 0;
    if (output.layout.size_bytes() > room || numbers > room / int64_t{sizeof(double)}) {
      return too_large(output, "reply");
    }
    reply_bytes_ += std::max(output.layout.size_bytes(), numbers * int64_t{sizeof(double)});
    place(output);
  }
  for (const Staged& output : outputs_) {
    reply_bytes_ += std::ssize(graph().descriptor(output.tensor).name());
  }
  staging_bytes_ = RoundUp(staging_bytes_, kMemoryAlignment);
  return absl::OkStatus();
}

Job::Demands Execution::demands() const {
  Demands demands{
      .buffers = {.scratch_bytes = staging_bytes_ + variant_->workspace_bytes(),
                  .staging_bytes = staging_bytes_},
      .stage_bytes = status_offset_bytes_,
      .collect_bytes = reply_bytes_,
      .footprints = {&bindings_.footprint()},
      .is_pipelined = context_.is_pipelined,
  };
  if (bound_) demands.footprints.push_back(&bound_->fixed().footprint());
  if (context_.separate_buffers) {
    demands.buffers.scratch_bytes = status_offset_bytes_ + kStatusBytes;
    std::vector<int64_t>& separate = demands.buffers.separate_bytes;
    for (const Staged& input : inputs_) separate.push_back(input.layout.size_bytes());
    for (const Staged& output : outputs_) separate.push_back(output.layout.size_bytes());
    separate.push_back(variant_->workspace_bytes());
  }
  return demands;
}

bool Execution::EnqueuesQuickly(const Slot& slot) {
  Place(slot);
  const ReplayCache::Mode mode = key_ ? slot.replays->ModeOf(*key_) : ReplayCache::Mode::kEager;
  if (mode != ReplayCache::Mode::kEager) return mode == ReplayCache::Mode::kReplay;
  // CUDA loads a kernel at its first launch, for which it may wait until the GPU is idle.
  const bool may_load =
      slot.stream->launch_context().cuda_stream != nullptr && !variant_->has_run();
  return variant_->step_count() <= kMaxQuickLaunches && !may_load;
}

absl::Status Execution::Stage(std::byte* staging) {
  began_ = Clock::now();
  for (const Staged& input : inputs_) {
    std::byte* to = staging + input.offset_bytes;
    if (input.binding == kUnbound && IsFreshSeed(graph(), input.tensor)) {
      StoreCode(to, DataType::kInt64, 0, RandomSeed());
    } else if (input.binding == kUnbound) {
      StoreCode(to, Info(input).type, 0, Info(input).value_code.value_or(0));
    } else {
      ABSL_RETURN_IF_ERROR(input.layout.Store({graph(), input.binding, input.tensor},
                                              request_.bindings(input.binding), to));
    }
  }
  std::memset(staging + status_offset_bytes_, 0, kStatusBytes);
  return absl::OkStatus();
}

absl::Status Execution::Enqueue(const Slot& slot) {
  Place(slot);
  const auto make_work = [&]() -> Stream::Work {
    return [launch = LaunchOn(slot), &stream = *slot.stream] { return launch.Enqueue(stream); };
  };
  return key_ ? slot.replays->Run(*key_, variant_->step_count(), make_work) : make_work()();
}

void Execution::Place(const Slot& slot) {
  if (std::exchange(stream_, slot.stream.get()) != nullptr) return;
  auto separate = slot.separate.begin();
  for (const auto* tensors : {&inputs_, &outputs_}) {
    for (const Staged& staged : *tensors) {
      bindings_.Place(staged.tensor, context_.separate_buffers
                                         ? (separate++)->data()
                                         : slot.scratch.data() + staged.offset_bytes);
    }
  }
  if (slot.replays) key_ = KeyOn(slot);
}

ReplayKey Execution::KeyOn(const Slot& slot) const {
  ReplayKey key;
  key.AddObject(variant_);
  key.AddObject(bound_);  // Stands for the address of each tensor that is fixed to it.
  for (const int64_t size : sizes_) key.Add(size);
  key.AddAddress(slot.scratch.data());
  key.AddAddress(slot.staging.data());
  key.Add(status_offset_bytes_);
  key.Add(staging_bytes_);
  for (const std::span<const TensorId> tensors : {open_inputs(), open_outputs()}) {
    for (const TensorId tensor : tensors) {
      key.Add(tensor);
      key.AddAddress(bindings_.addresses()[tensor]);
    }
  }
  return key;
}

Launch Execution::LaunchOn(const Slot& slot) const {
  std::byte* const scratch = slot.scratch.data();
  std::byte* const staging = slot.staging.data();
  const auto copy_of = [&](const Staged& staged) {
    return Launch::Copy{static_cast<std::byte*>(bindings_.addresses()[staged.tensor]),
                        staging + staged.offset_bytes, staged.layout.size_bytes()};
  };

  Launch launch{
      .variant = variant_.get(),
      .tensors = {bindings_.addresses().begin(), bindings_.addresses().end()},
      .sizes = sizes_,
      .workspace =
          context_.separate_buffers ? slot.separate.back().data() : scratch + staging_bytes_,
      .fault = reinterpret_cast<DataFault*>(scratch + status_offset_bytes_),
      .fetched = {scratch, staging, status_offset_bytes_ + kStatusBytes},
      .delivered = {scratch + status_offset_bytes_, staging + status_offset_bytes_,
                    staging_bytes_ - status_offset_bytes_},
  };
  for (const Staged& output : outputs_) {
    // What the kernels do not write would show an earlier call's bytes.
    if (output.layout.has_gaps() || Info(output).ragged) {
      launch.zeroed.emplace_back(copy_of(output).device, output.layout.size_bytes());
    }
  }
  if (context_.separate_buffers) {
    std::ranges::transform(inputs_, std::back_inserter(launch.more_inputs), copy_of);
    std::ranges::transform(outputs_, std::back_inserter(launch.more_outputs), copy_of);
    launch.delivered.bytes = kStatusBytes;
  }
  return launch;
}

absl::Status Execution::Collect(const std::byte* staging) {
  DataFault fault;
  std::memcpy(&fault, staging + status_offset_bytes_, sizeof fault);
  ABSL_RETURN_IF_ERROR(DescribeFault(graph(), fault));

  for (const Staged& staged : outputs_) {
    const std::byte* const from = staging + staged.offset_bytes;
    const bool as_numbers = request_.outputs_as_numbers();
    if (const auto unsafe = as_numbers ? staged.layout.FindUnsafeInteger(from) : std::nullopt) {
      return Refuse(Reason::kInvalidValue, "outputs_as_numbers",
                    absl::StrCat("outputs_as_numbers: output ", graph().TensorLabel(staged.tensor),
                                 " holds ", *unsafe,
                                 ", but numbers are doubles, which round integers "
                                 "beyond 2^53; unset outputs_as_numbers and read data.raw"));
    }
    v1::ExecuteResponse::Output& output = *context_.response.add_outputs();
    output.set_name(graph().descriptor(staged.tensor).name());
    output.set_uid(graph().descriptor(staged.tensor).uid());
    *output.mutable_data() = staged.layout.Load(from, as_numbers);
  }
  ReportTimes();
  return absl::OkStatus();
}

void Execution::ReportTimes() {
  using std::chrono::nanoseconds;
  nanoseconds queue = began_ - context_.admitted;
  const nanoseconds on_slot = Clock::now() - began_;
  const nanoseconds device = std::clamp(stream_->device_time(), nanoseconds(0), on_slot);
  nanoseconds copy = on_slot - device;
  if (context_.is_pipelined) queue += std::exchange(copy, {});  // It queues on the device.
  context_.times.queue.Record(queue);
  context_.times.copy.Record(copy);
  context_.times.device.Record(device);
  if (!request_.return_timings()) return;

  v1::Timings& timings = *context_.response.mutable_timings();
  timings.set_queue_ns(queue.count());
  timings.set_copy_ns(copy.count());
  timings.set_device_ns(device.count());
  timings.set_batched_calls(1);
}

std::span<const TensorId> Execution::open_inputs() const {
  return bound_ ? bound_->open_inputs() : graph().inputs();
}

std::span<const TensorId> Execution::open_outputs() const {
  return bound_ ? bound_->open_outputs() : graph().outputs();
}

}  // namespace kernelwire
