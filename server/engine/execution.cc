#include "server/engine/execution.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/element.h"
#include "graph/data_type.h"
#include "graph/fault.h"
#include "kernels/data_fault.h"
#include "server/engine/compiler.h"
#include "server/engine/limits.h"
#include "server/plan/data_fault.h"

namespace kernelwire {
namespace {

constexpr int64_t kStatusBytes = sizeof(DataFault);

}  // namespace

Execution::Execution(NamedPlan named, std::shared_ptr<const BoundPlan> bound,
                     v1::ExecuteRequest request, v1::ExecuteResponse& response,
                     bool separate_buffers)
    : named_(std::move(named)),
      bound_(std::move(bound)),
      request_(std::move(request)),
      response_(response),
      separate_buffers_(separate_buffers),
      bindings_(bound_ ? Bindings::Extending(bound_->fixed()) : Bindings(graph())) {}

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

  status_offset_bytes_ = RoundUp(staging_bytes_, int64_t{alignof(DataFault)});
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
  staging_bytes_ = RoundUp(staging_bytes_, kMemoryAlignment);
  return absl::OkStatus();
}

Job::Demands Execution::demands() const {
  Demands demands{
      .buffers = {.scratch_bytes = staging_bytes_ + variant_->workspace_bytes(),
                  .staging_bytes = staging_bytes_},
      .stage_bytes = status_offset_bytes_,
      .collect_bytes = reply_bytes_,
      .launches = std::ssize(variant_->choices()),
      .footprints = {&bindings_.footprint()},
  };
  if (bound_) demands.footprints.push_back(&bound_->fixed().footprint());
  if (separate_buffers_) {
    demands.buffers.scratch_bytes = status_offset_bytes_ + kStatusBytes;
    std::vector<int64_t>& separate = demands.buffers.separate_bytes;
    for (const Staged& input : inputs_) separate.push_back(input.layout.size_bytes());
    for (const Staged& output : outputs_) separate.push_back(output.layout.size_bytes());
    separate.push_back(variant_->workspace_bytes());
  }
  return demands;
}

absl::Status Execution::Stage(std::byte* staging) {
  for (const Staged& input : inputs_) {
    std::byte* to = staging + input.offset_bytes;
    if (input.binding == kUnbound) {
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
  Lane& lane = *slot.lane;
  std::byte* const scratch = slot.scratch.data();
  std::byte* const staging = slot.staging.data();

  ABSL_RETURN_IF_ERROR(lane.CopyToDevice(scratch, staging, status_offset_bytes_ + kStatusBytes));
  auto separate = slot.separate.begin();
  const auto next_address = [&](int64_t offset_bytes) {
    return separate_buffers_ ? (separate++)->data() : scratch + offset_bytes;
  };
  for (const Staged& input : inputs_) {
    std::byte* const address = next_address(input.offset_bytes);
    bindings_.Place(input.tensor, address);
    if (separate_buffers_) {
      ABSL_RETURN_IF_ERROR(
          lane.CopyToDevice(address, staging + input.offset_bytes, input.layout.size_bytes()));
    }
  }
  for (const Staged& output : outputs_) {
    std::byte* const address = next_address(output.offset_bytes);
    bindings_.Place(output.tensor, address);
    // What the kernels do not write would show an earlier call's bytes.
    if (output.layout.has_gaps() || Info(output).ragged) {
      ABSL_RETURN_IF_ERROR(lane.Zero(address, output.layout.size_bytes()));
    }
  }

  Invocation invocation{.tensors = bindings_.addresses(),
                        .sizes = sizes_,
                        .workspace = next_address(staging_bytes_),
                        .stream = lane.stream()};
  invocation.stream.fault = reinterpret_cast<DataFault*>(scratch + status_offset_bytes_);
  ABSL_RETURN_IF_ERROR(variant_->Enqueue(invocation));
  return CopyOut(slot);
}

absl::Status Execution::CopyOut(const Slot& slot) const {
  const auto copy = [&slot](int64_t offset_bytes, const void* from, int64_t bytes) {
    return slot.lane->CopyToHost(slot.staging.data() + offset_bytes,
                                 static_cast<const std::byte*>(from), bytes);
  };
  const std::byte* const status_block = slot.scratch.data() + status_offset_bytes_;
  if (!separate_buffers_) {
    return copy(status_offset_bytes_, status_block, staging_bytes_ - status_offset_bytes_);
  }
  for (const Staged& output : outputs_) {
    ABSL_RETURN_IF_ERROR(copy(output.offset_bytes, bindings_.addresses()[output.tensor],
                              output.layout.size_bytes()));
  }
  return copy(status_offset_bytes_, status_block, kStatusBytes);
}

absl::Status Execution::Collect(const std::byte* staging) {
  DataFault fault;
  std::memcpy(&fault, staging + status_offset_bytes_, sizeof fault);
  ABSL_RETURN_IF_ERROR(DescribeFault(graph(), fault));

  for (const Staged& staged : outputs_) {
    v1::ExecuteResponse::Output& output = *response_.add_outputs();
    output.set_name(graph().descriptor(staged.tensor).name());
    output.set_uid(graph().descriptor(staged.tensor).uid());
    *output.mutable_data() =
        staged.layout.Load(staging + staged.offset_bytes, request_.outputs_as_numbers());
  }
  return absl::OkStatus();
}

std::span<const TensorId> Execution::open_inputs() const {
  return bound_ ? bound_->open_inputs() : graph().inputs();
}

std::span<const TensorId> Execution::open_outputs() const {
  return bound_ ? bound_->open_outputs() : graph().outputs();
}

}  // namespace kernelwire
