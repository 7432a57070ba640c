// Runs random graphs of views, concatenations and pointwise nodes on the CPU, and compares them
// with arrays that were copied element by element. A wrong stride, offset or lifetime shows.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/workers.h"
#include "server/plan/passes/workspace.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using absl_testing::IsOk;
using Index = std::vector<int64_t>;

constexpr int64_t kLargestN = 6;

// A dimension: `factor`, times the size of "n" if it is named.
struct Axis {
  int64_t factor = 1;
  bool is_named = false;
};

struct Array {
  int64_t uid = 0;
  std::vector<Axis> axes;
  std::vector<float> elements;  // Row-major.
};

class RandomGraph {
 public:
  explicit RandomGraph(int seed) : random_(seed), n_(Below(kLargestN + 1)) {
    Array input = {.uid = sketch_.Input({2, kLargestN, 12}, R"(dim_names: ["", "n", ""])"),
                   .axes = {{2}, {1, true}, {12}},
                   .elements = std::vector<float>(2 * n_ * 12)};
    std::iota(input.elements.begin(), input.elements.end(), 1.0F);
    arrays_.push_back(std::move(input));
    for (int node = 0; node < 10; ++node) {
      const Array& source = arrays_[arrays_.size() - 1 - Below(std::min(node + 1, 3))];
      arrays_.push_back(Grow(source));
      if (node == 9 || Below(4) == 0) sketch_.Output(arrays_.back().uid);
    }
  }

  const Sketch& sketch() const { return sketch_; }
  int64_t n() const { return n_; }
  // By uid.
  const std::vector<Array>& arrays() const { return arrays_; }

 private:
  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  int64_t SizeOf(Axis axis) const { return axis.factor * (axis.is_named ? n_ : 1); }

  Array Grow(const Array& x) {
    const int64_t axis = Below(std::ssize(x.axes));
    const bool may_grow = x.axes.size() < 5 && x.elements.size() < 300;
    const int64_t choice = Below(8);
    if (choice == 0) return Transpose(x);
    if (choice == 1 && !x.axes[axis].is_named) return Slice(x, axis);
    if (choice == 2 && may_grow) return Broadcast(x);
    if (choice == 3 && may_grow) return Concatenate(x, axis);
    if (choice <= 5) return Reshape(x, axis);
    Array y = {sketch_.Pointwise("ADD", {x.uid, x.uid}), x.axes, x.elements};
    for (float& element : y.elements) element *= 2;
    return y;
  }

  Array Transpose(const Array& x) {
    Index order(x.axes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    std::vector<Axis> axes;
    for (const int64_t axis : order) axes.push_back(x.axes[axis]);
    const std::string fields = absl::StrFormat("permutation: [%s]", absl::StrJoin(order, ","));
    return Gather(sketch_.View("transpose", x.uid, fields), axes, x, [&](Index& index) {
      const Index permuted = index;
      for (size_t axis = 0; axis < order.size(); ++axis) index[order[axis]] = permuted[axis];
    });
  }

  Array Slice(const Array& x, int64_t axis) {
    const int64_t begin = Below(x.axes[axis].factor);
    const int64_t end = begin + 1 + Below(x.axes[axis].factor - begin);
    const int64_t step = 1 + Below(2);
    std::vector<Axis> axes = x.axes;
    axes[axis].factor = CeilDiv(end - begin, step);
    const std::string fields =
        absl::StrFormat("ranges { axis: %d begin: %d end: %d step: %d }", axis, begin, end, step);
    return Gather(sketch_.View("slice", x.uid, fields), axes, x,
                  [&](Index& index) { index[axis] = begin + index[axis] * step; });
  }

  Array Broadcast(const Array& x) {
    std::vector<Axis> axes = x.axes;
    axes.insert(axes.begin(), {2});
    return Gather(sketch_.View("broadcast", x.uid, DimsOf(axes)), axes, x,
                  [](Index& index) { index.erase(index.begin()); });
  }

  Array Concatenate(const Array& x, int64_t axis) {
    std::vector<Axis> axes = x.axes;
    axes[axis].factor *= 2;
    const int64_t uid = sketch_.Node(
        absl::StrFormat("concatenate { inputs: [%d, %d] output: $ axis: %d }", x.uid, x.uid, axis));
    return Gather(uid, axes, x, [&](Index& index) { index[axis] %= SizeOf(x.axes[axis]); });
  }

  // Joins `axis` with the next, or splits it.
  Array Reshape(const Array& x, int64_t axis) {
    std::vector<Axis> axes = x.axes;
    if (axis + 1 < std::ssize(axes) && Below(2) == 0) {
      axes[axis].factor *= axes[axis + 1].factor;
      axes[axis].is_named |= axes[axis + 1].is_named;
      axes.erase(axes.begin() + axis + 1);
    } else if (axes.size() < 6) {
      const int64_t part = std::gcd(axes[axis].factor, 2 + Below(2));
      axes[axis].factor /= part;
      axes.insert(axes.begin() + axis + Below(2), {part});
    }
    return {sketch_.View("reshape", x.uid, DimsOf(axes)), axes, x.elements};
  }

  static std::string DimsOf(const std::vector<Axis>& axes) {
    std::string fields;
    for (const auto [factor, is_named] : axes) {
      absl::StrAppendFormat(&fields, R"(dims: %d dim_names: "%s" )", factor,
                            is_named ? absl::StrCat(factor, "*n") : "");
    }
    return fields;
  }

  // `to_source` turns an index of the result into one of `x`.
  Array Gather(int64_t uid, const std::vector<Axis>& axes, const Array& x,
               const std::function<void(Index&)>& to_source) const {
    int64_t volume = 1;
    for (const Axis axis : axes) volume *= SizeOf(axis);
    Array y = {uid, axes};
    for (int64_t element = 0; element < volume; ++element) {
      Index index(axes.size());
      for (int64_t axis = std::ssize(axes), rest = element; axis-- > 0;) {
        index[axis] = rest % SizeOf(axes[axis]);
        rest /= SizeOf(axes[axis]);
      }
      to_source(index);
      int64_t source = 0;
      for (size_t axis = 0; axis < index.size(); ++axis) {
        source = source * SizeOf(x.axes[axis]) + index[axis];
      }
      y.elements.push_back(x.elements[source]);
    }
    return y;
  }

  std::mt19937 random_;
  const int64_t n_;
  Sketch sketch_;
  std::vector<Array> arrays_;
};

struct alignas(kWorkspaceAlignmentBytes) Block {
  std::array<std::byte, kWorkspaceAlignmentBytes> bytes;
};

void ExpectRightOutputs(const RandomGraph& random, const PlanOptions& options) {
  const Graph graph = random.sketch().Build();
  const std::vector<int64_t> sizes = {random.n()};
  const auto plan = Plan::Compile(graph, {}, options);
  ASSERT_THAT(plan, IsOk());
  const auto variant = (*plan)->GetOrPlanVariant(graph, sizes);
  ASSERT_THAT(variant, IsOk());

  const auto expected = [&](TensorId id) { return random.arrays()[graph.descriptor(id).uid()]; };
  std::vector<std::vector<float>> memory(graph.tensors().size());
  for (const TensorId id : graph.inputs()) memory[id] = expected(id).elements;
  for (const TensorId id : graph.outputs()) memory[id].resize(expected(id).elements.size());
  std::vector<void*> tensors(memory.size());
  std::ranges::transform(memory, tensors.begin(), [](auto& elements) { return elements.data(); });
  // One block more than it needs, which must stay as it is.
  std::vector<Block> workspace((*variant)->workspace_bytes() / sizeof(Block) + 1);
  cpu::ThreadPool pool(1);
  cpu::Workers workers(pool);

  ASSERT_THAT((*variant)->Enqueue({.tensors = tensors,
                                   .sizes = sizes,
                                   .workspace = workspace.front().bytes.data(),
                                   .launch_context = {.workers = &workers}}),
              IsOk());
  for (const TensorId id : graph.outputs()) EXPECT_EQ(memory[id], expected(id).elements);
  EXPECT_EQ(workspace.back().bytes, Block{}.bytes);
}

TEST(RandomGraphTest, OutputsHoldTheRightElements) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    ExpectRightOutputs(RandomGraph(seed), {.fuse = seed % 4 != 0});
  }
}

TEST(RandomGraphTest, ViewsAreAsAlignedAsTheySay) {
  for (int seed = 0; seed < 100; ++seed) {
    const RandomGraph random(seed);
    const Planned planned(random.sketch());
    const ValueTable& values = planned.program.values;
    for (ValueId id = 0; id < values.size(); ++id) {
      const int64_t base = values.tensor(id) ? 16 : kWorkspaceAlignmentBytes;
      const int64_t address = base + 4 * values.offset(id).Evaluate({{random.n()}});
      ASSERT_EQ(address % values[id].alignment_bytes, 0) << "seed " << seed << ", value " << id;
    }
  }
}

}  // namespace
}  // namespace kernelwire
