// usage: kernelwire-bench-growth [NODES]
// Prints the CPU time that validating and planning take at NODES (500) and at ten times as many,
// for graphs of several shapes. It needs no GPU.

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/ir/graph.h"
#include "server/device/named_devices.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"

namespace kernelwire {
namespace {

using absl::StrFormat;

constexpr int kRepeats = 5;
constexpr int64_t kWidth = 256;

// Grows a graph from its input x, which is [batch, kWidth].
class Grower : public Sketch {
 public:
  explicit Grower(int nodes) : nodes_(nodes) {
    proto().set_io_data_type(v1::DATA_TYPE_BFLOAT16);
    proto().set_intermediate_data_type(v1::DATA_TYPE_BFLOAT16);
  }

  void Chain() {
    while (HasRoom()) x_ = Pointwise("TANH", {x_});
    Output(x_);
  }

  void FanOut() {
    while (HasRoom()) Output(Pointwise("TANH", {x_}));
  }

  // Every result is alive at once.
  void FanIn() {
    std::vector<int64_t> parts;
    while (HasRoom()) parts.push_back(Pointwise("TANH", {x_}));
    Output(Node(StrFormat("concatenate {inputs: [%s] output: $}", absl::StrJoin(parts, ","))));
  }

  void ViewsOfViews() {
    for (x_ = Linear(x_, kWidth); HasRoom();) {
      x_ = View("transpose", Reshape(x_, "0, 16, 16"), "permutation: [0, 2, 1]");
      x_ = Reshape(View("transpose", x_, "permutation: [0, 2, 1]"), "0, -1");
    }
    Output(Pointwise("TANH", {x_}));
  }

  void SlicesOfOneProduct() {
    const int64_t product = Linear(x_, nodes_ * 8);
    for (int at = 0; HasRoom(); at += 8) Output(Pointwise("SWISH", {Slice(product, at, at + 8)}));
  }

  void AppendsToOneCache() {
    const int64_t rows = Reshape(Linear(x_, 64), "0, 1, 1, 64");
    for (int64_t cache = Cache(); HasRoom();) cache = AppendPaged(cache, rows);
  }

  void DecoderLayers() {
    const int64_t table = Input({512, 32}, "data_type: DATA_TYPE_FLOAT32");
    while (HasRoom()) {
      const int64_t qkv = Reshape(Linear(Norm(x_), 6 * 64), "0, 6, 64");
      const int64_t qk = Node(StrFormat("rope {x: %d cos: %d sin: %d positions: %d y: $}",
                                        Slice(qkv, 0, 5), table, table, starts_));
      const int64_t q = Reshape(Slice(qk, 0, 4), "0, 1, 4, 64");
      const int64_t k = AppendPaged(Cache(), Reshape(Slice(qk, 4, 5), "0, 1, 1, 64"));
      const int64_t v = AppendPaged(Cache(), Reshape(Slice(qkv, 5, 6), "0, 1, 1, 64"));
      const int64_t o =
          Node(StrFormat("attention {q: %d k: %d v: %d page_table: %d kv_lens: %d o: $}", q, k, v,
                         pages_, starts_));
      x_ = Pointwise("ADD", {x_, Linear(Reshape(o, "0, -1"), kWidth)});
      const int64_t both = Linear(Norm(x_), 2 * kWidth);
      const int64_t gate = Pointwise("SWISH", {Slice(both, 0, kWidth)});
      const int64_t gated = Pointwise("MUL", {gate, Slice(both, kWidth, 2 * kWidth)});
      x_ = Pointwise("ADD", {x_, Linear(gated, kWidth)});
    }
    Output(x_);
  }

 private:
  bool HasRoom() { return proto().nodes_size() < nodes_; }

  int64_t Linear(int64_t x, int64_t columns) {
    return Matmul(x, Input({kWidth, columns}, StrFormat("strides: [1, %d]", kWidth)));
  }
  int64_t Norm(int64_t x) {
    return Node(StrFormat("rms_norm {x: %d scale: %d y: $}", x, Input({kWidth})));
  }
  int64_t Reshape(int64_t x, std::string_view dims) {
    return View("reshape", x, StrFormat("dims: [%s]", dims));
  }
  int64_t Slice(int64_t x, int64_t begin, int64_t end) {
    return View("slice", x, StrFormat("ranges {axis: 1 begin: %d end: %d}", begin, end));
  }
  int64_t Cache() { return Input({64, 16, 1, 64}); }
  int64_t AppendPaged(int64_t cache, int64_t rows) {
    return Node(
        StrFormat("cache_append {cache: %d values: %d positions: %d page_table: %d output: $}",
                  cache, rows, starts_, pages_));
  }

  const int nodes_;
  int64_t x_ = Input({16, kWidth}, "dim_names: ['batch', '']");
  const int64_t starts_ = Input({16}, "dim_names: 'batch' data_type: DATA_TYPE_INT32");
  const int64_t pages_ = Input({16, 4}, "dim_names: ['batch', ''] data_type: DATA_TYPE_INT32");
};

// The least of several runs, so that other work on the machine matters little.
double CpuMilliseconds(absl::FunctionRef<absl::Status()> work) {
  std::vector<std::clock_t> times;
  for (int run = 0; run < kRepeats; ++run) {
    const std::clock_t start = std::clock();
    CHECK_OK(work());
    times.push_back(std::clock() - start);
  }
  return 1e3 * static_cast<double>(std::ranges::min(times)) / CLOCKS_PER_SEC;
}

std::vector<double> TimeStages(void (Grower::*shape)(), int nodes) {
  Grower grower(nodes);
  (grower.*shape)();
  const Graph graph = grower.Build();
  return {CpuMilliseconds([&] { return Graph::Create(grower.proto()).status(); }),
          CpuMilliseconds([&] { return Plan::Compile(graph, {}).status(); }),
          CpuMilliseconds([&] { return Plan::Compile(graph, H100()).status(); })};
}

void Report(std::string_view name, void (Grower::*shape)(), int nodes) {
  const std::vector<double> few = TimeStages(shape, nodes);
  const std::vector<double> many = TimeStages(shape, 10 * nodes);
  absl::PrintF("%s", name);
  for (size_t stage = 0; stage < few.size(); ++stage) {
    absl::PrintF("\t%.1f, %.1f (%.1fx)", few[stage], many[stage], many[stage] / few[stage]);
  }
  absl::PrintF("\n");
}

}  // namespace
}  // namespace kernelwire

int main(int argc, char** argv) {
  using kernelwire::Grower;
  using kernelwire::Report;
  int nodes = 500;
  QCHECK(argc == 1 || (argc == 2 && absl::SimpleAtoi(argv[1], &nodes) && nodes > 0))
      << "usage: kernelwire-bench-growth [NODES]";
  absl::PrintF("ms at %d, %d nodes\tvalidate\tplan for a CPU\tplan for an H100\n", nodes,
               10 * nodes);
  Report("chain", &Grower::Chain, nodes);
  Report("fan-out", &Grower::FanOut, nodes);
  Report("fan-in", &Grower::FanIn, nodes);
  Report("views of views", &Grower::ViewsOfViews, nodes);
  Report("slices of one product", &Grower::SlicesOfOneProduct, nodes);
  Report("appends to one cache", &Grower::AppendsToOneCache, nodes);
  Report("decoder layers", &Grower::DecoderLayers, nodes);
}
