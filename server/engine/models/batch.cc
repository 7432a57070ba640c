// Fills a batch, and moves bytes between it and its members.

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/cord.h"
#include "base/element.h"
#include "server/engine/models/batch_layout.h"

namespace kernelwire {
namespace {

using Ints = std::span<const int64_t>;

// Of the inputs and outputs together. Beyond this, one launch fewer saves nothing.
constexpr int64_t kMaxBatchBytes = int64_t{64} << 20;
constexpr int64_t kMinPaddedSize = 16;

// To 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
int64_t RoundToTwoBits(int64_t size) {
  return RoundUp(size, std::max<int64_t>(1, std::bit_floor(static_cast<uint64_t>(size)) / 2));
}

// Contiguous row-major elements.
struct Block {
  Block(const TensorInfo& info, Sizes sizes) : element_bytes(BytesOf(info.type, 1)) {
    for (const Dim& dim : info.dims) dims.push_back(dim.Evaluate(sizes));
  }
  Block(const Block& like, Ints other_dims)
      : element_bytes(like.element_bytes), dims(other_dims.begin(), other_dims.end()) {}

  // Of the dimensions from `axis` on.
  int64_t BytesFrom(size_t axis) const {
    return std::accumulate(dims.begin() + axis, dims.end(), element_bytes, std::multiplies());
  }

  int64_t element_bytes;
  BatchLayout::OwnedSizes dims;
};

// Copies the corner with the dims of `box` from one block to another.
void CopyCorner(const Block& box, const Block& from_block, const char* from, const Block& to_block,
                char* to, size_t axis = 0) {
  const int64_t box_step = box.BytesFrom(axis + 1);
  const int64_t from_step = from_block.BytesFrom(axis + 1);
  const int64_t to_step = to_block.BytesFrom(axis + 1);
  if (box_step == from_step && box_step == to_step) {
    std::memcpy(to, from, box.dims[axis] * box_step);
    return;
  }
  for (int64_t i = 0; i < box.dims[axis]; ++i) {
    CopyCorner(box, from_block, from + i * from_step, to_block, to + i * to_step, axis + 1);
  }
}

}  // namespace

bool BatchLayout::Batch::Accepts(const Member& member, double max_padding) const {
  if (members_.empty()) return true;
  const OwnedSizes sizes = SizesWith(member);
  const double padding = layout_.VolumeAt(sizes) - own_volume_ - layout_.VolumeAt(member.sizes);
  return padding <= max_padding &&
         sizes[layout_.batch_] <= layout_.graph_->symbol_maxima()[layout_.batch_] &&
         layout_.AreAlike(*members_.front(), member) &&
         layout_.BytesAt(layout_.inputs_, sizes) + layout_.BytesAt(layout_.outputs_, sizes) <=
             kMaxBatchBytes;
}

void BatchLayout::Batch::Add(const Member& member) {
  sizes_ = SizesWith(member);
  own_volume_ += layout_.VolumeAt(member.sizes);
  members_.push_back(&member);
}

BatchLayout::OwnedSizes BatchLayout::Batch::SizesWith(const Member& member) const {
  OwnedSizes sizes = member.sizes;
  if (members_.empty()) return sizes;
  sizes[layout_.batch_] += sizes_[layout_.batch_];
  for (const SymbolId dim : layout_.padded_) sizes[dim] = std::max(sizes[dim], sizes_[dim]);
  return sizes;
}

bool BatchLayout::Batch::is_full() const {
  return !members_.empty() &&
         sizes_[layout_.batch_] == layout_.graph_->symbol_maxima()[layout_.batch_];
}

int64_t BatchLayout::Batch::input_bytes() const {
  return layout_.BytesAt(layout_.inputs_, RoundedSizes());
}

BatchLayout::OwnedSizes BatchLayout::Batch::RoundedSizes() const {
  const Graph& graph = *layout_.graph_;
  OwnedSizes sizes = sizes_;
  const auto round = [&](SymbolId dim, int64_t least) {
    sizes[dim] = std::min(RoundToTwoBits(std::max(sizes[dim], least)), graph.symbol_maxima()[dim]);
  };
  round(layout_.batch_, 1);
  for (const SymbolId dim : layout_.padded_) round(dim, kMinPaddedSize);
  const bool fits =
      layout_.BytesAt(layout_.inputs_, sizes) + layout_.BytesAt(layout_.outputs_, sizes) <=
      kMaxBatchBytes;
  return fits && graph.CheckSizes(sizes).ok() ? sizes : sizes_;
}

v1::ExecuteRequest BatchLayout::Batch::Merge() const {
  const Graph& graph = *layout_.graph_;
  const OwnedSizes sizes = RoundedSizes();
  v1::ExecuteRequest request;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    (*request.mutable_dim_sizes())[graph.symbol_names()[dim]] = sizes[dim];
  }
  for (size_t input = 0; input < layout_.inputs_.size(); ++input) {
    const BatchedTensor& batched = layout_.inputs_[input];
    if (batched.batch_axis != kShared) {
      v1::Binding& binding = *request.add_bindings();
      binding.set_uid(graph.descriptor(batched.tensor).uid());
      *binding.mutable_data() = layout_.MergeInput(input, members_, sizes);
    } else if (const v1::Binding* shared = members_.front()->inputs[input]) {
      *request.add_bindings() = *shared;
    }
  }
  return request;
}

std::vector<v1::ExecuteResponse> BatchLayout::Batch::Split(const v1::ExecuteResponse& reply) const {
  std::vector<v1::ExecuteResponse> responses(members_.size());
  for (int index = 0; index < reply.outputs_size(); ++index) {
    const v1::ExecuteResponse::Output& whole = reply.outputs(index);
    const BatchedTensor& batched = layout_.outputs_[index];
    absl::Cord raw = whole.data().raw();
    const char* rows = raw.Flatten().data();

    for (size_t member = 0; member < members_.size(); ++member) {
      const Block own(layout_.graph_->tensors()[batched.tensor], members_[member]->sizes);
      const Block batch(own, whole.data().dims());
      // A copy, since a share of the batch's buffer would let one slow reader hold on to all of it.
      std::string bytes(own.BytesFrom(0), '\0');
      CopyCorner(own, batch, rows, own, bytes.data());
      rows += own.dims[batched.batch_axis] * batch.BytesFrom(batched.batch_axis + 1);

      v1::ExecuteResponse::Output& output = *responses[member].add_outputs();
      output.set_name(whole.name());
      output.set_uid(whole.uid());
      output.mutable_data()->set_data_type(whole.data().data_type());
      output.mutable_data()->mutable_dims()->Assign(own.dims.begin(), own.dims.end());
      output.mutable_data()->set_raw(absl::Cord(std::move(bytes)));
    }
  }
  return responses;
}

double BatchLayout::VolumeAt(Sizes sizes) const {
  auto volume = static_cast<double>(sizes[batch_]);
  for (const SymbolId dim : padded_) {
    volume *= static_cast<double>(std::bit_ceil<uint64_t>(std::max(sizes[dim], kMinPaddedSize)));
  }
  return volume;
}

int64_t BatchLayout::BytesAt(std::span<const BatchedTensor> batched_tensors, Sizes sizes) const {
  int64_t bytes = 0;
  for (const BatchedTensor& batched : batched_tensors) {
    if (batched.batch_axis == kShared) continue;
    bytes +=
        std::min(Block(graph_->tensors()[batched.tensor], sizes).BytesFrom(0), kMaxBatchBytes + 1);
  }
  return bytes;
}

v1::TensorData BatchLayout::MergeInput(size_t input, std::span<const Member* const> members,
                                       Sizes sizes) const {
  const BatchedTensor& batched = inputs_[input];
  const TensorInfo& info = graph_->tensors()[batched.tensor];
  const Block batch(info, sizes);
  const int64_t row_bytes = batch.BytesFrom(batched.batch_axis + 1);
  std::string bytes(batch.BytesFrom(0), '\0');
  if (batched.pad_code != 0) {
    const int64_t elements = std::ssize(bytes) / batch.element_bytes;
    for (int64_t i = 0; i < elements; ++i) StoreCode(bytes.data(), info.type, i, batched.pad_code);
  }

  int64_t row = 0;
  for (const Member* member : members) {
    const Block own(info, member->sizes);
    absl::Cord raw = member->inputs[input]->data().raw();
    CopyCorner(own, own, raw.Flatten().data(), batch, bytes.data() + row * row_bytes);
    row += member->sizes[batch_];
  }
  // The rows that rounding added repeat the first, which is as valid as the batch is.
  Block one_row = batch;
  one_row.dims[batched.batch_axis] = 1;
  for (; row < sizes[batch_]; ++row) {
    CopyCorner(one_row, batch, bytes.data(), batch, bytes.data() + row * row_bytes);
  }

  v1::TensorData data;
  data.set_raw(absl::Cord(std::move(bytes)));
  return data;
}

}  // namespace kernelwire
