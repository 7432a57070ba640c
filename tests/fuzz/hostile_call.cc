#include "tests/fuzz/hostile_call.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/element.h"
#include "graph/ir/data_type.h"

namespace kernelwire::fuzz {
namespace {

constexpr int64_t kMaxTensorElements = 1 << 18;
constexpr int64_t kMaxProducts = 1 << 25;
// A longer tensor of floats repeats its first bytes.
constexpr int64_t kFreshElements = 8 * 61;

class CallMaker {
 public:
  CallMaker(const Graph& graph, Random& random) : graph_(graph), random_(random) {}

  bool ChooseSizes() {
    sizes_.clear();
    for (const int64_t maximum : graph_.symbol_maxima()) {
      const int64_t small = 1 + random_.Below(std::min<int64_t>(maximum, 40));
      sizes_.push_back(random_.OneIn(20) ? 0 : random_.Pick<int64_t>({1, small, small, maximum}));
    }
    return graph_.CheckSizes(sizes_).ok() &&
           std::ranges::all_of(graph_.tensors(), [&](auto& tensor) { return IsSmall(tensor); }) &&
           std::ranges::all_of(graph_.nodes(), [&](auto& node) { return IsQuick(node); });
  }

  HostileCall Make() && {
    for (const TensorInfo& tensor : graph_.tensors()) {
      for (const Dim& dim : tensor.dims) bounds_.push_back(At(dim));
    }
    for (size_t symbol = 0; symbol < sizes_.size(); ++symbol) {
      (*call_.request.mutable_dim_sizes())[graph_.symbol_names()[symbol]] = sizes_[symbol];
    }
    call_.request.set_outputs_as_numbers(random_.OneIn(10));
    for (const TensorId id : graph_.inputs()) {
      const TensorInfo& tensor = graph_.tensors()[id];
      if (tensor.value_code && (!tensor.is_runtime_value || random_.OneIn(2))) continue;
      tensor.is_updated || random_.OneIn(4) ? BindResident(id) : BindInline(id);
    }
    for (const TensorId id : graph_.outputs()) {
      if (random_.OneIn(5)) BindResident(id);
    }
    return std::move(call_);
  }

 private:
  int64_t At(const Dim& dim) const { return dim.Evaluate(sizes_); }
  int64_t VolumeOf(int64_t id) const { return At(Volume(graph_.tensors()[id].dims)); }
  int64_t SizeOf(int64_t id, int axis_from_end) const {
    return At(graph_.tensors()[id].dims.rbegin()[axis_from_end]);
  }

  // The elements from its first to its last.
  int64_t Reach(const TensorInfo& tensor) const {
    if (At(Volume(tensor.dims)) == 0) return 0;
    int64_t reach = 1;
    for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
      reach += (At(tensor.dims[axis]) - 1) * At(tensor.strides[axis]);
    }
    return reach;
  }

  // An empty tensor may have any other dims, and must still be quick.
  bool IsSmall(const TensorInfo& tensor) const {
    return std::max(At(Volume(tensor.dims)), Reach(tensor)) <= kMaxTensorElements;
  }

  bool IsQuick(const v1::Node& node) const {
    const auto fits = [](int64_t count, int64_t each) {
      return each <= kMaxProducts / (count + 1);
    };
    if (node.has_matmul()) return fits(VolumeOf(node.matmul().c()), SizeOf(node.matmul().a(), 0));
    if (const v1::GroupedMatmul& grouped = node.grouped_matmul(); node.has_grouped_matmul()) {
      return fits(VolumeOf(grouped.c()), SizeOf(grouped.a(), 0));
    }
    if (!node.has_attention()) return true;
    const v1::Attention& attention = node.attention();
    const int64_t pages = attention.has_page_table() ? SizeOf(attention.page_table(), 0) : 1;
    return fits(VolumeOf(attention.q()), SizeOf(attention.k(), 2) * pages);
  }

  v1::Binding& AddBinding(TensorId id) {
    v1::Binding& binding = *call_.request.add_bindings();
    binding.set_uid(graph_.descriptor(id).uid());
    return binding;
  }

  void BindInline(TensorId id) {
    const TensorInfo& tensor = graph_.tensors()[id];
    v1::Binding& binding = AddBinding(id);
    if (tensor.is_runtime_value && random_.OneIn(2)) {
      return IsFloat(tensor.type) ? binding.mutable_scalar()->set_float64(random_.EdgeReal())
                                  : binding.mutable_scalar()->set_int64(HostileIndex());
    }
    v1::TensorData& data = *binding.mutable_data();
    for (const Dim& dim : tensor.dims) data.add_dims(At(dim));
    if (VolumeOf(id) < 20 && random_.OneIn(10)) {
      return data.mutable_numbers()->resize(static_cast<int>(VolumeOf(id)), random_.EdgeReal());
    }
    data.set_raw(Contents(id, Reach(tensor)));
  }

  // The view ends where its tensor does, so that a memory checker sees an access past it.
  void BindResident(TensorId id) {
    const TensorInfo& tensor = graph_.tensors()[id];
    v1::TensorView& view = *AddBinding(id).mutable_resident();
    for (const Dim& dim : tensor.dims) view.add_dims(At(dim));
    for (const Dim& stride : tensor.strides) view.add_strides(At(stride));
    // As little alignment as the graph allows.
    const int64_t least =
        std::max<int64_t>(std::min<int64_t>(tensor.alignment_bytes, 256) * 8 / BitsOf(tensor.type),
                          IsSubByte(tensor.type) ? 4 : 1);
    view.set_offset(random_.OneIn(3) ? least : 0);

    v1::UploadRequest& upload = call_.uploads.emplace_back();
    upload.mutable_create()->set_data_type(ToProto(tensor.type));
    upload.mutable_create()->add_dims(view.offset() + Reach(tensor));
    std::string bytes = std::string(BytesOf(tensor.type, view.offset()), '\x7f');
    bytes += Contents(id, Reach(tensor));
    bytes.resize(BytesOf(tensor.type, upload.create().dims(0)));
    upload.set_chunk(std::move(bytes));
  }

  std::string Contents(TensorId id, int64_t count) {
    const DataType type = graph_.tensors()[id].type;
    std::string bytes(BytesOf(type, count), '\0');
    if (count == 0) return bytes;
    const bool is_index = type == DataType::kInt32 || type == DataType::kInt64;
    is_index ? FillIndices(id, count, bytes) : FillNumbers(type, count, bytes);
    while (random_.OneIn(4)) {
      const int64_t at = random_.Pick<int64_t>({0, count - 1, random_.Below(count)});
      is_index ? StoreElement(bytes.data(), type, at, HostileIndex())
               : StoreElement(bytes.data(), type, at, random_.EdgeReal());
    }
    return bytes;
  }

  void FillNumbers(DataType type, int64_t count, std::string& bytes) {
    const int64_t fresh = std::min(count, kFreshElements);
    const int64_t fresh_bytes = BytesOf(type, fresh);
    if (!IsFloat(type) || random_.OneIn(10)) {
      std::generate_n(bytes.begin(), fresh_bytes,
                      [&] { return static_cast<char>(random_.Bits()); });
    } else {
      const double spread = random_.OneIn(10) ? 0 : 1.0 / 64;
      const double least = random_.OneIn(10) ? random_.EdgeReal() : random_.Pick({-1, 0});
      for (int64_t i = 0; i < fresh; ++i) {
        StoreElement(bytes.data(), type, i,
                     least + static_cast<double>(random_.Below(99)) * spread);
      }
    }
    for (size_t at = fresh_bytes; at < bytes.size(); at += fresh_bytes) {
      bytes.copy(&bytes[at], std::min<size_t>(fresh_bytes, bytes.size() - at));
    }
  }

  // What an index means is not known here, but its bound is likely to be some tensor's dimension.
  void FillIndices(TensorId id, int64_t count, std::string& bytes) {
    std::vector<int64_t> values(count);
    const auto ragged = std::ranges::find_if(graph_.tensors(), [id](const TensorInfo& tensor) {
      return tensor.ragged && tensor.ragged->offsets == id;
    });
    if (ragged == graph_.tensors().end()) {
      const int64_t bound = random_.Pick<int64_t>({2, 9, 9, random_.Pick(bounds_) + 1});
      for (int64_t& value : values) value = random_.Below(bound);
    } else {
      const int64_t rows = At(ragged->dims[0]);
      const int64_t step = At(ragged->strides[0]) / ragged->ragged->multiplier;
      for (int64_t& value : values) value = random_.Below(rows + 1) * step;
      values.back() = random_.OneIn(4) ? values.back() : rows * step;
      values.front() = 0;
      std::ranges::sort(values);
    }
    for (int64_t i = 0; i < count; ++i) {
      StoreElement(bytes.data(), graph_.tensors()[id].type, i, values[i]);
    }
  }

  // Extreme, or at a dimension's end, or at a product of two, such as a paged cache's capacity.
  int64_t HostileIndex() {
    if (random_.OneIn(2)) return random_.EdgeInteger();
    uint64_t bound = random_.Pick(bounds_);
    if (random_.OneIn(3)) bound *= random_.Pick(bounds_);
    bound += random_.Below(3) - 1;
    return static_cast<int64_t>(random_.OneIn(6) ? -bound : bound);
  }

  const Graph& graph_;
  Random& random_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> bounds_;  // Every dimension of every tensor.
  HostileCall call_;
};

}  // namespace

std::optional<HostileCall> MakeHostileCall(const Graph& graph, Random& random) {
  CallMaker maker(graph, random);
  for (int attempt = 0; attempt < 8; ++attempt) {
    if (maker.ChooseSizes()) return std::move(maker).Make();
  }
  return std::nullopt;
}

}  // namespace kernelwire::fuzz
