#include "server/engine/tensors/tensor_store.h"

#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/ir/data_type.h"
#include "graph/validate/descriptor_check.h"
#include "graph/validate/fault.h"
#include "server/engine/tensors/transfers.h"

namespace kernelwire {
namespace {

// The tensor that `request` describes, without its memory.
absl::StatusOr<ResidentTensor> CheckTensor(const v1::AllocateRequest& request,
                                           std::string_view field_prefix) {
  const auto refuse = [field_prefix](Reason reason, std::string_view member,
                                     std::string_view problem) {
    const std::string field = absl::StrCat(field_prefix, member);
    return Refuse(reason, field, absl::StrCat(field, " ", problem));
  };
  if (request.data_type() == v1::DATA_TYPE_UNSPECIFIED) {
    return refuse(Reason::kAttributeNotSet, "data_type", "is not set");
  }
  const DataType type = FromProto(request.data_type());
  if (type == DataType::kUnset) {
    return refuse(Reason::kInvalidValue, "data_type",
                  absl::StrCat("is ", static_cast<int>(request.data_type()), ", which is no type"));
  }
  if (request.dims_size() > kMaxRank) {
    return refuse(Reason::kInvalidValue, "dims",
                  absl::StrCat("has rank ", request.dims_size(), "; the most is ", kMaxRank));
  }
  int64_t elements = 1;
  for (const int64_t dim : request.dims()) {
    if (dim < 0 || __builtin_mul_overflow(elements, dim, &elements) || elements > kMaxElements) {
      return refuse(Reason::kInvalidValue, "dims",
                    absl::StrFormat("is [%s]; expected sizes from 0 whose product is at most 2^56",
                                    absl::StrJoin(request.dims(), ", ")));
    }
  }
  return ResidentTensor{.id = RandomId("tensor-"),
                        .type = type,
                        .dims = {request.dims().begin(), request.dims().end()},
                        .elements = elements};
}

}  // namespace

v1::ResidentTensor Describe(const ResidentTensor& tensor) {
  v1::ResidentTensor described;
  described.set_tensor_id(tensor.id);
  described.set_data_type(ToProto(tensor.type));
  described.mutable_dims()->Assign(tensor.dims.begin(), tensor.dims.end());
  described.set_size_bytes(tensor.size_bytes());
  return described;
}

TensorStore::TensorStore(Admission& admission, Executor& executor, TaskQueue& workers,
                         const Limits& limits, LeaseTable::Clock clock)
    : admission_(admission),
      scheduler_(executor.scheduler()),
      allocator_(executor.pool(), workers, limits),
      leases_(limits, std::move(clock), allocator_) {}

void TensorStore::Create(const Caller& caller, const v1::AllocateRequest& request,
                         std::string_view field_prefix, Done<Tensor> done) {
  if (!admission_.Admit(caller.tenant, {.is_call = false, .for_lease = true}, done)) return;
  absl::StatusOr<ResidentTensor> tensor = CheckTensor(request, field_prefix);
  if (!tensor.ok()) return done(tensor.status());
  const absl::Status leased =
      leases_.Check(caller.tenant, request.lease_id(), absl::StrCat(field_prefix, "lease_id"));
  if (!leased.ok()) return done(leased);
  allocator_.Allocate(caller, *std::move(tensor), std::move(done));
}

void TensorStore::Allocate(const Caller& caller, const v1::AllocateRequest& request,
                           Done<v1::AllocateResponse> done) {
  auto zero = [this, caller, lease_id = request.lease_id(),
               done = std::move(done)](absl::StatusOr<Tensor> created) mutable {
    if (!created.ok()) return done(created.status());
    std::unique_ptr<Job> job = ZeroJob(*created);
    const Cost cost = {.bytes = static_cast<double>((*created)->size_bytes())};
    auto publish = [this, caller, lease_id = std::move(lease_id), tensor = *std::move(created),
                    done = std::move(done)](absl::Status status) mutable {
      v1::AllocateResponse response;
      *response.mutable_tensor() = Describe(*tensor);
      status.Update(caller.GivenUp());
      if (status.ok()) status = leases_.AddTensor(caller.tenant, lease_id, "lease_id", tensor);
      tensor = nullptr;
      status.ok() ? done(std::move(response)) : done(std::move(status));
    };
    scheduler_.Submit(caller, std::move(job), cost, std::move(publish));
  };
  Create(caller, request, "", std::move(zero));
}

void TensorStore::CopyChunk(const Caller& caller, std::unique_ptr<Job> job, int64_t bytes,
                            bool is_first, StatusDone done) {
  const Admission::Request chunk = {.is_call = false,
                                    .bytes = bytes,
                                    .for_lease = true,
                                    .may_overdraw = !is_first && bytes <= kChunkBytes};
  if (!admission_.Admit(caller.tenant, chunk, done)) return;
  scheduler_.Submit(caller, std::move(job), {.bytes = static_cast<double>(bytes)}, std::move(done));
}

absl::StatusOr<v1::BindResponse> TensorStore::Bind(const Caller& caller, NamedPlan named,
                                                   const v1::BindRequest& request) {
  const auto find = [&](std::string_view id, std::string_view field) {
    return leases_.FindTensor(caller.tenant, id, field);
  };
  ABSL_ASSIGN_OR_RETURN(auto bound, BoundPlan::Create(std::move(named), request, find));
  ABSL_RETURN_IF_ERROR(caller.GivenUp());
  v1::BindResponse response;
  ABSL_ASSIGN_OR_RETURN(*response.mutable_bound_plan_id(),
                        leases_.AddBoundPlan(caller.tenant, request.lease_id(), std::move(bound)));
  return response;
}

void TensorStore::DropExpired() {
  leases_.CloseExpired();
  allocator_.RetryWaiting();
}

}  // namespace kernelwire
