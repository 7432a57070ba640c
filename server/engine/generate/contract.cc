#include "server/engine/generate/contract.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/ir/data_type.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

constexpr std::string_view kKnownTokens = "kernelwire.known_tokens";
constexpr std::string_view kTokenSources = "kernelwire.token_sources";

// These bound the host memory that a step takes.
constexpr int64_t kMaxBatch = 4096;
constexpr int64_t kMaxTokens = int64_t{1} << 20;
constexpr int64_t kMaxTableEntries = int64_t{1} << 24;
constexpr int64_t kMaxPages = int64_t{1} << 20;

template <typename... Parts>
absl::Status Broken(std::string_view member, const Parts&... problem) {
  const std::string field = absl::StrCat("generation", member.empty() ? "" : ".", member);
  return Refuse(Reason::kInvalidValue, field, absl::StrCat(field, " ", problem...));
}

absl::Status CheckRange(std::string_view member, int64_t value, int64_t min, int64_t max) {
  if (value >= min && value <= max) return absl::OkStatus();
  return Broken(member, "is ", value, "; expected ", min, " to ", max);
}

absl::Status CheckNumbers(const v1::Generation& generation) {
  ABSL_RETURN_IF_ERROR(CheckRange("max_batch", generation.max_batch(), 1, kMaxBatch));
  ABSL_RETURN_IF_ERROR(
      CheckRange("max_tokens", generation.max_tokens(), generation.max_batch(), kMaxTokens));
  ABSL_RETURN_IF_ERROR(CheckRange("max_length", generation.max_length(), 1, INT32_MAX));
  return CheckRange("cache_tokens", generation.cache_tokens(), 0, INT32_MAX);
}

// Fills in a Contract, and sees that each tensor that the weights leave open has exactly one role.
class Checker {
 public:
  Checker(const BoundPlan& weights, const v1::Generation& generation)
      : weights_(weights),
        graph_(*weights.named().graph),
        generation_(generation),
        open_inputs_(weights.open_inputs().begin(), weights.open_inputs().end()) {}

  absl::StatusOr<Contract> Check() && {
    contract_.max_batch = generation_.max_batch();
    contract_.max_tokens = generation_.max_tokens();
    contract_.cache_tokens = generation_.cache_tokens();
    contract_.decode_dim_name = generation_.decode_dim_name();
    contract_.symbols = maxima().size();
    ABSL_RETURN_IF_ERROR(CheckInputs());
    ABSL_RETURN_IF_ERROR(CheckPools());
    ABSL_RETURN_IF_ERROR(CheckLogits());
    for (const TensorId tensor : weights_.open_inputs()) {
      if (!open_inputs_.contains(tensor) || graph_.tensors()[tensor].value_code) continue;
      return Broken("", "gives the input ", graph_.TensorLabel(tensor),
                    " no role, and it is not bound as a weight");
    }
    ABSL_RETURN_IF_ERROR(CheckLength());

    const int64_t batch = contract_.max_batch;
    const int64_t tokens = contract_.max_tokens;
    const int64_t pages = contract_.max_table_width;
    ABSL_RETURN_IF_ERROR(CheckStep({1, 1, 1, contract_.TableWidth(1)}));
    ABSL_RETURN_IF_ERROR(CheckStep({batch, batch, batch, pages}));
    ABSL_RETURN_IF_ERROR(CheckStep({1, 0, tokens, pages}));
    ABSL_RETURN_IF_ERROR(CheckStep({batch, 0, tokens, pages}));
    return std::move(contract_);
  }

 private:
  absl::StatusOr<const TensorInfo*> Claim(std::string_view member, int64_t uid) {
    const std::optional<TensorId> tensor = graph_.FindTensorByUid(uid);
    if (!tensor || open_inputs_.erase(*tensor) == 0) {
      return Broken(member, "is ", uid, ", which is no input, or is a weight, or has another role");
    }
    const TensorInfo& info = graph_.tensors()[*tensor];
    if (info.strides == ContiguousStrides(info.dims) && !info.ragged) return &info;
    return Broken(member, "is ", graph_.TensorLabel(*tensor), ", which is not contiguous");
  }

  absl::Status CheckInputs() {
    const auto uid_of = [this](std::string_view name) {
      return graph_.descriptor(*graph_.FindTensorByName(name)).uid();
    };
    open_inputs_.erase(*graph_.FindTensorByName(kDrawnTokens));
    const v1::Generation& g = generation_;
    if (!g.has_page_table()) return Broken("page_table", "is not set");
    using Input = std::tuple<Role, std::string_view, bool, int64_t>;
    for (const auto& [role, member, is_set, uid] : {
             Input{Role::kKnownTokens, "tokens", true, uid_of(kKnownTokens)},
             Input{Role::kTokenSources, "tokens", true, uid_of(kTokenSources)},
             Input{Role::kPositions, "positions", g.has_positions(), g.positions()},
             Input{Role::kTokenPages, "token_pages", g.has_token_pages(), g.token_pages()},
             Input{Role::kTokenSlots, "token_slots", g.has_token_slots(), g.token_slots()},
             Input{Role::kOffsets, "offsets", g.has_offsets(), g.offsets()},
             Input{Role::kLengths, "lengths", g.has_lengths(), g.lengths()},
             Input{Role::kPageTable, "page_table", g.has_page_table(), g.page_table()},
         }) {
      if (!is_set) continue;
      ABSL_ASSIGN_OR_RETURN(const TensorInfo* const info, Claim(member, uid));
      const size_t rank = StepShape().DimsOf(role).size();
      if (info->type != DataType::kInt32 || info->dims.size() != rank) {
        return Broken(member, "is ", Spell(*info), "; expected int32 of rank ", rank);
      }
      contract_.inputs[static_cast<size_t>(role)] = uid;
    }
    return absl::OkStatus();
  }

  absl::Status CheckPools() {
    if (generation_.pools().empty()) return Broken("pools", "is empty");
    for (const int64_t uid : generation_.pools()) {
      const std::string member = absl::StrCat("pools[", contract_.pools.size(), "]");
      ABSL_ASSIGN_OR_RETURN(const TensorInfo* const info, Claim(member, uid));
      Contract::Pool& pool = contract_.pools.emplace_back(Contract::Pool{uid, info->type});
      for (const Dim& dim : std::span(info->dims).subspan(1)) {
        if (dim.constant()) pool.page_dims.push_back(*dim.constant());
      }
      if (!info->is_updated || !info->dims[0].symbol() || pool.page_dims.empty() ||
          pool.page_dims.size() + 1 != info->dims.size()) {
        return Broken(member, "is ", Spell(*info), "; expected [pool_pages, page_size, ...] with ",
                      "only the first dimension named, and that the graph updates it");
      }
      if (contract_.pools.size() == 1) {
        contract_.page_size = pool.page_dims[0];
        contract_.max_pool_pages = std::min(info->dims[0].Evaluate(maxima()), kMaxPages);
      }
      if (pool.page_dims[0] != contract_.page_size) {
        return Broken(member, "has pages of ", pool.page_dims[0], " tokens, and pools[0] of ",
                      contract_.page_size);
      }
    }
    // One page is kept for the sequences that pad a step.
    if (contract_.max_pool_pages >= 2) return absl::OkStatus();
    return Broken("pools", "may have only one page; expected at least 2");
  }

  absl::Status CheckLogits() {
    const std::span<const TensorId> outputs = weights_.open_outputs();
    if (!generation_.has_logits() || outputs.size() != 1 ||
        outputs.size() != graph_.outputs().size() ||
        graph_.descriptor(outputs[0]).uid() != generation_.logits()) {
      return Broken("logits", "must be the uid of the graph's only output");
    }
    const TensorInfo& info = graph_.tensors()[outputs[0]];
    if (info.dims.size() != 2 || !info.dims[1].constant() || !IsFloat(info.type) ||
        BitsOf(info.type) < 16 || info.strides != ContiguousStrides(info.dims) || info.ragged) {
      return Broken("logits", "is ", Spell(info),
                    "; expected contiguous [sequences, vocabulary] floats of 16 bits or more");
    }
    contract_.logits_uid = generation_.logits();
    contract_.logits_type = info.type;
    contract_.vocabulary = *info.dims[1].constant();
    for (const int32_t token : generation_.stop_tokens()) {
      ABSL_RETURN_IF_ERROR(CheckRange("stop_tokens", token, 0, contract_.vocabulary - 1));
      contract_.stop_tokens.push_back(token);
    }
    return absl::OkStatus();
  }

  absl::Status CheckLength() {
    const Dim& width = graph_.tensors()[*graph_.FindTensorByUid(generation_.page_table())].dims[1];
    const int64_t widest = width.Evaluate(maxima());
    const int64_t needed = (generation_.max_length() - 1) / contract_.page_size + 1;
    const int64_t allowed = kMaxTableEntries / contract_.max_batch;
    contract_.has_fixed_table_width = width.constant().has_value();
    contract_.table_width_symbol = width.symbol();
    if (widest < needed || (contract_.has_fixed_table_width && widest > allowed)) {
      return Broken("page_table", "has room for ", widest, " pages a sequence; max_length needs ",
                    needed, ", and a fixed size may be at most ", allowed);
    }
    contract_.max_table_width =
        contract_.has_fixed_table_width ? widest : std::min(needed, allowed);
    contract_.max_length =
        needed <= allowed ? generation_.max_length() : allowed * contract_.page_size;
    return absl::OkStatus();
  }

  absl::Status CheckStep(const StepShape& shape) const {
    absl::Status status = Solve(shape);
    if (status.ok()) return status;
    return Broken("", absl::StrFormat("allows a step of %d tokens in %d sequences of %d pages, %d "
                                      "of them decodes, and the graph does not: %s",
                                      shape.tokens, shape.sequences, shape.pages, shape.decodes,
                                      status.message()));
  }

  absl::Status Solve(const StepShape& shape) const {
    SizeSolver solver = Bindings::Extending(weights_.fixed()).sizes();
    const auto observe = [&](int64_t uid, const std::vector<int64_t>& dims) {
      return solver.Observe(*graph_.FindTensorByUid(uid), dims, "generation");
    };
    if (const std::string& name = contract_.decode_dim_name; !name.empty()) {
      ABSL_RETURN_IF_ERROR(solver.SetSize(name, shape.decodes, "decode_dim_name"));
    }
    for (size_t role = 0; role < kRoles; ++role) {
      if (!contract_.inputs[role]) continue;
      ABSL_RETURN_IF_ERROR(observe(*contract_.inputs[role], shape.DimsOf(static_cast<Role>(role))));
    }
    for (const Contract::Pool& pool : contract_.pools) {
      std::vector<int64_t> dims = pool.page_dims;
      dims.insert(dims.begin(), contract_.max_pool_pages);
      ABSL_RETURN_IF_ERROR(observe(pool.uid, dims));
    }
    ABSL_RETURN_IF_ERROR(observe(contract_.logits_uid, {shape.sequences, contract_.vocabulary}));
    return solver.Solve().status();
  }

  Sizes maxima() const { return graph_.symbol_maxima(); }
  std::string Spell(const TensorInfo& info) const {
    return absl::StrCat(info.type, " ", ToString(info.dims, graph_.symbol_names()));
  }

  const BoundPlan& weights_;
  const Graph& graph_;
  const v1::Generation& generation_;
  absl::flat_hash_set<TensorId> open_inputs_;  // Those that have no role yet.
  Contract contract_;
};

}  // namespace

std::vector<int64_t> StepShape::DimsOf(Role role) const {
  if (role == Role::kOffsets) return {sequences + 1};
  if (role == Role::kLengths) return {sequences};
  if (role == Role::kPageTable) return {sequences, pages};
  return {tokens};
}

absl::StatusOr<v1::Graph> WithTokenFeed(v1::Graph graph, const v1::Generation& generation) {
  ABSL_RETURN_IF_ERROR(CheckNumbers(generation));
  absl::flat_hash_set<int64_t> uids;
  v1::Tensor* tokens = nullptr;
  for (v1::Tensor& tensor : *graph.mutable_tensors()) {
    uids.insert(tensor.uid());
    if (generation.has_tokens() && tensor.uid() == generation.tokens()) tokens = &tensor;
  }
  const auto type_of = [&graph](const v1::Tensor& tensor) {
    return tensor.data_type() ? tensor.data_type() : graph.io_data_type();
  };
  if (tokens == nullptr || tokens->is_virtual() || tokens->dims_size() != 1 ||
      type_of(*tokens) != v1::DATA_TYPE_INT32) {
    return Broken("tokens", "must be the uid of an int32 input of rank 1");
  }
  tokens->set_data_type(v1::DATA_TYPE_INT32);

  int64_t unused_uid = 0;
  const auto add_like_tokens = [&](std::string_view name) -> v1::Tensor& {
    while (!uids.insert(unused_uid).second) ++unused_uid;
    v1::Tensor& added = *graph.add_tensors() = *tokens;
    added.set_uid(unused_uid);
    added.set_name(name);
    added.set_is_virtual(name.empty());
    return added;
  };
  v1::Tensor& drawn = add_like_tokens(kDrawnTokens);
  drawn.set_dims(0, generation.max_batch() + 1);
  drawn.clear_dim_names();

  v1::Node& fetch = *graph.add_nodes();
  fetch.set_name("kernelwire.fetch_drawn");
  fetch.mutable_gather()->set_data(drawn.uid());
  fetch.mutable_gather()->set_indices(add_like_tokens(kTokenSources).uid());
  fetch.mutable_gather()->set_output(add_like_tokens("").uid());

  v1::Node& merge = *graph.add_nodes();
  merge.set_name("kernelwire.merge_tokens");
  merge.set_compute_data_type(v1::DATA_TYPE_INT32);
  merge.mutable_pointwise()->set_mode(v1::POINTWISE_MODE_ADD);
  merge.mutable_pointwise()->add_inputs(add_like_tokens(kKnownTokens).uid());
  merge.mutable_pointwise()->add_inputs(fetch.gather().output());
  merge.mutable_pointwise()->set_output(tokens->uid());
  tokens->set_is_virtual(true);
  return graph;
}

absl::StatusOr<Contract> Contract::Check(const BoundPlan& weights,
                                         const v1::Generation& generation) {
  for (const std::string_view name : {kDrawnTokens, kKnownTokens, kTokenSources}) {
    if (!weights.fixed().is_bound(*weights.named().graph->FindTensorByName(name))) continue;
    return Broken("", "leaves ", Quoted(name), " to the server; do not bind it");
  }
  return Checker(weights, generation).Check();
}

int64_t Contract::page_bytes() const {
  double bytes = 0;  // Each pool's size fits an integer, but their sum may not.
  for (const Pool& pool : pools) {
    int64_t elements = 1;
    for (const int64_t dim : pool.page_dims) elements *= dim;
    bytes += static_cast<double>(BytesOf(pool.type, elements));
  }
  return static_cast<int64_t>(std::min(bytes, 0x1p62));
}

// Few widths, so that steps share variants and replay as CUDA graphs.
int64_t Contract::TableWidth(int64_t pages) const {
  int64_t rounded = 1;
  while (rounded < pages) rounded *= 4;
  return has_fixed_table_width ? max_table_width : std::min(rounded, max_table_width);
}

}  // namespace kernelwire
