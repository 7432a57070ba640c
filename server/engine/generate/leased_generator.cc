#include "server/engine/generate/leased_generator.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "graph/ir/data_type.h"
#include "graph/validate/fault.h"
#include "server/engine/generate/cache_layout.h"

namespace kernelwire {
namespace {

// One Bind, from its checks through the allocation of each tensor of the cache and the warm-up to
// its answer.
class PendingBind : public std::enable_shared_from_this<PendingBind> {
 public:
  PendingBind(const Generator::Context& context, TensorStore& tensors, Caller caller,
              Done<v1::BindResponse> done)
      : context_(context), tensors_(tensors), caller_(std::move(caller)), done_(std::move(done)) {}

  absl::Status Prepare(const v1::BindRequest& request, const Limits& limits) {
    lease_id_ = request.lease_id();
    ABSL_RETURN_IF_ERROR(caller_.GivenUp());
    ABSL_RETURN_IF_ERROR(tensors_.leases().Check(caller_.tenant, lease_id_, "lease_id"));
    if (!request.has_graph()) {
      return Refuse(Reason::kAttributeNotSet, "graph", "a language model needs the graph itself");
    }
    ABSL_ASSIGN_OR_RETURN(const v1::Graph graph,
                          WithTokenFeed(request.graph(), request.generation()));
    ABSL_ASSIGN_OR_RETURN(Compiled compiled, context_.plans.Compile(caller_.tenant, graph));
    const auto find = [this](std::string_view id, std::string_view field) {
      return tensors_.leases().FindTensor(caller_.tenant, id, field);
    };
    ABSL_ASSIGN_OR_RETURN(weights_, BoundPlan::Create(std::move(compiled.named), request, find));
    ABSL_ASSIGN_OR_RETURN(contract_, Contract::Check(*weights_, request.generation()));

    // Half, since the same program often goes on to load something else.
    const Quota& resident = tensors_.resident_bytes();
    const int64_t free_bytes =
        std::min({context_.executor.pool().memory().free_resident_bytes(),
                  limits.max_resident_bytes - resident.used(),
                  limits.max_tenant_resident_bytes - resident.used(caller_.tenant)});
    ABSL_ASSIGN_OR_RETURN(layout_,
                          LayOutCache(contract_, context_.executor.device().kind, free_bytes / 2));
    return absl::OkStatus();
  }

  void Continue(const absl::Status& status) {
    if (status.ok() && cache_.size() < layout_.size()) return AllocateNext();
    if (status.ok() && generator_ == nullptr) {
      generator_ =
          std::make_shared<Generator>(context_, caller_.tenant, contract_, weights_, cache_);
      return std::shared_ptr(generator_)->WarmUp([self = shared_from_this()] {
        self->Continue(absl::OkStatus());
      });
    }
    absl::StatusOr<v1::BindResponse> response = status.ok() ? Publish() : status;
    for (const auto& tensor : std::exchange(cache_, {})) {
      if (!response.ok()) tensors_.leases().Discard(tensor->id);
    }
    weights_ = nullptr;
    generator_ = nullptr;
    done_(std::move(response));
  }

 private:
  void AllocateNext() {
    const ResidentTensor& next = layout_[cache_.size()];
    v1::AllocateRequest request;
    request.set_lease_id(lease_id_);
    request.set_data_type(ToProto(next.type));
    request.mutable_dims()->Assign(next.dims.begin(), next.dims.end());
    tensors_.Allocate(
        caller_, request,
        [self = shared_from_this()](const absl::StatusOr<v1::AllocateResponse>& made) {
          self->Continue(made.ok() ? self->Keep(made->tensor()) : made.status());
        });
  }

  absl::Status Keep(const v1::ResidentTensor& made) {
    ABSL_ASSIGN_OR_RETURN(
        auto tensor, tensors_.leases().FindTensor(caller_.tenant, made.tensor_id(), "lease_id"));
    cache_.push_back(std::move(tensor));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::BindResponse> Publish() {
    ABSL_RETURN_IF_ERROR(caller_.GivenUp());
    LeaseTable::LanguageModel model = {generator_};
    for (const auto& tensor : cache_) model.cache_ids.push_back(tensor->id);
    v1::BindResponse response;
    *response.mutable_generation() = model.generator->info();
    ABSL_ASSIGN_OR_RETURN(
        *response.mutable_bound_plan_id(),
        tensors_.leases().AddBoundPlan(caller_.tenant, lease_id_, weights_, std::move(model)));
    return response;
  }

  const Generator::Context context_;
  TensorStore& tensors_;
  const Caller caller_;
  Done<v1::BindResponse> done_;

  std::string lease_id_;
  std::shared_ptr<const BoundPlan> weights_;
  Contract contract_;
  std::vector<ResidentTensor> layout_;
  Generator::Tensors cache_;  // As much of the layout as has been allocated.
  std::shared_ptr<Generator> generator_;
};

}  // namespace

void BindGenerator(const Generator::Context& context, TensorStore& tensors, const Limits& limits,
                   const Caller& caller, const v1::BindRequest& request,
                   Done<v1::BindResponse> done) {
  const auto bind = std::make_shared<PendingBind>(context, tensors, caller, std::move(done));
  bind->Continue(bind->Prepare(request, limits));
}

}  // namespace kernelwire
