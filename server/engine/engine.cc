#include "server/engine/engine.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/ir/data_type.h"
#include "graph/validate/descriptor_check.h"
#include "graph/validate/fault.h"
#include "server/engine/tensors/download.h"
#include "server/engine/tensors/transfers.h"

namespace kernelwire {
namespace {

// Of a saved model, whose graph has been validated and compiled already.
constexpr Seconds kExplainTime{0.01};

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

absl::Status ShuttingDown() {
  return Refuse(Reason::kShuttingDown, "", "the server is shutting down");
}

int64_t SizeOf(const google::protobuf::MessageLite& message) {
  return static_cast<int64_t>(message.ByteSizeLong());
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

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Device& device, Options options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StreamPool> pool, StreamPool::Create(device, options.pool));
  return absl::WrapUnique(new Engine(device, std::move(options), std::move(pool)));
}

Engine::Engine(const Device& device, Options options, std::unique_ptr<StreamPool> pool)
    : device_(device.info()),
      needs_polling_(device.needs_polling()),
      options_(std::move(options)),
      pool_(std::move(pool)),
      tensors_(*pool_, copy_threads_, options_.limits),
      pinned_plan_bytes_("bytes in pinned plans", options_.limits, &Limits::max_bound_plan_bytes),
      admission_(options_.limits),
      compiler_(device_, options_.plan, options_.limits),
      leases_(options_.limits, options_.clock, tensors_),
      scheduler_(*pool_, copy_threads_, device_.kind, options_.limits),
      copy_threads_(options_.copy_threads),
      compile_threads_(options_.compile_threads, options_.limits) {}

template <typename Result, typename Work>
void Engine::OnCompileThread(const Caller& caller, Seconds estimate, Done<Result> done, Work work) {
  compile_threads_.Post(caller.tenant, estimate,
                        [caller, done = std::move(done), work = std::move(work)]() mutable {
                          if (absl::Status given_up = caller.GivenUp(); !given_up.ok())
                            return done(std::move(given_up));
                          done(work(caller));
                        });
}

void Engine::RunAside(const Caller& caller, const Admission::Request& waiting, Seconds estimate,
                      StatusDone task) {
  if (!Admit(caller, waiting, task)) return;
  compile_threads_.Post(caller.tenant, estimate,
                        [caller, task = std::move(task)]() mutable { task(caller.GivenUp()); });
}

void Engine::Compile(const Caller& caller, v1::CompileRequest request,
                     Done<v1::CompileResponse> done) {
  if (!Admit(caller, {.bytes = SizeOf(request)}, done)) return;
  if (!request.model().empty()) {
    return OnCompileThread(caller, kExplainTime, std::move(done),
                           [this, request = std::move(request)](const Caller& /*asker*/) {
                             return DescribeModel(request);
                           });
  }
  if (IsTiny(request.graph())) return done(compiler_.Compile(caller.tenant, request));
  const Seconds estimate = CompileTime(request.graph());
  OnCompileThread(caller, estimate, std::move(done),
                  [this, request = std::move(request)](const Caller& asker) {
                    return compiler_.Compile(asker.tenant, request);
                  });
}

void Engine::Bind(const Caller& caller, v1::BindRequest request, Done<v1::BindResponse> done) {
  if (!Admit(caller, {.bytes = SizeOf(request), .for_lease = true}, done)) return;
  Seconds estimate = CompileTime(request.graph());
  if (request.has_graph_id()) {
    const auto known = compiler_.FindGraph(caller.tenant, request.graph_id());
    if (known.ok()) estimate = CompileTime(**known);
  }
  OnCompileThread(caller, estimate, std::move(done),
                  [this, request = std::move(request)](const Caller& asker) {
                    return BindNow(asker, request);
                  });
}

absl::StatusOr<v1::BindResponse> Engine::BindNow(const Caller& caller,
                                                 const v1::BindRequest& request) {
  const std::string_view tenant = caller.tenant;
  ABSL_RETURN_IF_ERROR(leases_.Check(tenant, request.lease_id(), "lease_id"));
  Compiled compiled;
  if (request.has_graph()) {
    ABSL_ASSIGN_OR_RETURN(compiled, compiler_.Compile(tenant, request.graph()));
  } else if (request.has_graph_id()) {
    ABSL_ASSIGN_OR_RETURN(auto graph, compiler_.FindGraph(tenant, request.graph_id()));
    ABSL_ASSIGN_OR_RETURN(compiled, compiler_.Compile(tenant, std::move(graph)));
  } else {
    return Refuse(Reason::kAttributeNotSet, "plan", "the request needs a graph or a graph_id");
  }
  const auto find = [&](std::string_view id, std::string_view field) {
    return leases_.FindTensor(tenant, id, field);
  };
  ABSL_ASSIGN_OR_RETURN(auto bound, BoundPlan::Create(std::move(compiled.named), request, find));
  ABSL_RETURN_IF_ERROR(caller.GivenUp());
  v1::BindResponse response;
  ABSL_ASSIGN_OR_RETURN(*response.mutable_bound_plan_id(),
                        leases_.AddBoundPlan(tenant, request.lease_id(), std::move(bound)));
  return response;
}

void Engine::CreateTensor(const Caller& caller, const v1::AllocateRequest& request,
                          std::string_view field_prefix, Done<Tensor> done) {
  if (!Admit(caller, {.is_call = false, .for_lease = true}, done)) return;
  absl::StatusOr<ResidentTensor> tensor = CheckTensor(request, field_prefix);
  if (!tensor.ok()) return done(tensor.status());
  const absl::Status leased =
      leases_.Check(caller.tenant, request.lease_id(), absl::StrCat(field_prefix, "lease_id"));
  if (!leased.ok()) return done(leased);
  tensors_.Allocate(caller, *std::move(tensor), std::move(done));
}

void Engine::Allocate(const Caller& caller, v1::AllocateRequest request,
                      Done<v1::AllocateResponse> done) {
  if (!Admit(caller, {.for_lease = true}, done)) return;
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
  CreateTensor(caller, request, "", std::move(zero));
}

void Engine::Submit(const Caller& caller, std::unique_ptr<Job> job, int64_t bytes, bool is_first,
                    StatusDone done) {
  const Admission::Request part = {.is_call = false,
                                   .bytes = bytes,
                                   .for_lease = true,
                                   .may_overdraw = !is_first && bytes <= Download::kChunkBytes};
  if (!Admit(caller, part, done)) return;
  scheduler_.Submit(caller, std::move(job), {.bytes = static_cast<double>(bytes)}, std::move(done));
}

absl::StatusOr<v1::ReleaseResponse> Engine::Release(const Caller& caller,
                                                    const v1::ReleaseRequest& request) {
  ABSL_RETURN_IF_ERROR(leases_.Release(caller.tenant, request));
  return v1::ReleaseResponse();
}

absl::StatusOr<v1::OpenLeaseResponse> Engine::OpenLease(const Caller& caller,
                                                        const v1::OpenLeaseRequest& request) {
  ABSL_RETURN_IF_ERROR(admission_.status());
  ABSL_ASSIGN_OR_RETURN(auto response, leases_.Open(caller.tenant, request.ttl_ms()));
  response.set_route(options_.route);
  return response;
}

absl::StatusOr<v1::RenewLeaseResponse> Engine::RenewLease(const Caller& caller,
                                                          const v1::RenewLeaseRequest& request) {
  return leases_.Renew(caller.tenant, request.lease_id());
}

absl::StatusOr<v1::CloseLeaseResponse> Engine::CloseLease(const Caller& caller,
                                                          const v1::CloseLeaseRequest& request) {
  ABSL_RETURN_IF_ERROR(leases_.Close(caller.tenant, request.lease_id()));
  return v1::CloseLeaseResponse();
}

void Engine::RunHousekeeping() {
  if (options_.watchdog > Seconds::zero())
    scheduler_.CheckProgress(options_.clock(), options_.watchdog);
  if (const absl::Status lost = health(); !lost.ok()) {
    admission_.Close(lost);
    tensors_.RetryWaiting(lost);
    return scheduler_.AbandonJobs();
  }
  admission_.set_latency(scheduler_.latency());
  scheduler_.DropUnwanted();
  for (const auto& [name, model] : models_) {
    if (model->batcher() != nullptr) model->batcher()->DropUnwanted();
  }
  leases_.CloseExpired();
  tensors_.RetryWaiting();
}

void Engine::Drain() { admission_.Drain(ShuttingDown()); }

void Engine::Close() { admission_.Close(ShuttingDown()); }

}  // namespace kernelwire
