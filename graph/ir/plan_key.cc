#include "graph/ir/plan_key.h"

#include "graph/ir/canonical_bytes.h"

namespace kernelwire {
namespace {

void AddDims(const Dims& dims, CanonicalBytes& bytes) {
  bytes.Add(std::ssize(dims));
  for (const Dim& dim : dims) {
    bytes.Add(dim.constant_term()).Add(std::ssize(dim.terms()));
    for (const Dim::Term& term : dim.terms()) {
      bytes.Add(term.coefficient).Add(std::ssize(term.symbols));
      for (const SymbolId symbol : term.symbols) bytes.Add(symbol);
    }
  }
}

void AddTensor(const TensorInfo& tensor, CanonicalBytes& bytes) {
  // Unpacked, so that a new member cannot be left out of the key by mistake.
  const auto& [type, dims, strides, has_declared_strides, is_virtual, alignment_bytes, value_code,
               is_runtime_value, ragged, storage, is_updated, slice_begins] = tensor;
  for (const Dims* list : {&dims, &strides, &slice_begins}) AddDims(*list, bytes);
  for (const bool flag :
       {has_declared_strides, is_virtual, value_code.has_value(), is_runtime_value, is_updated}) {
    bytes.Add(int64_t{flag});
  }
  bytes.Add(static_cast<int64_t>(type)).Add(alignment_bytes).Add(storage.value_or(-1));
  bytes.Add(static_cast<int64_t>(value_code.value_or(0)));
  bytes.Add(ragged ? ragged->offsets : -1).Add(ragged ? ragged->multiplier : 0);
}

}  // namespace

std::string PlanKeyOf(const Graph& graph, std::optional<SymbolId> batch_symbol) {
  CanonicalBytes bytes;
  bytes.Add(int64_t{graph.allow_tf32()}).Add(batch_symbol.value_or(-1));
  bytes.Add(std::ssize(graph.symbol_maxima()));
  for (const int64_t maximum : graph.symbol_maxima()) bytes.Add(maximum);
  bytes.Add(std::ssize(graph.tensors()));
  for (const TensorInfo& tensor : graph.tensors()) AddTensor(tensor, bytes);
  for (const v1::Node& node : graph.nodes()) bytes.Add(node);
  return bytes.Sha256();
}

}  // namespace kernelwire
