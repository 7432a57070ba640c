#include "server/plan/explain.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace kernelwire {
namespace {

// The most launches in a layer that is folded. It keeps the search linear in the plan's length.
constexpr size_t kMaxLayerLaunches = 128;
// Fewer are easier to read than the line that would stand for them.
constexpr size_t kMinFoldedLaunches = 4;

// A step in which a kernel runs.
struct Launch {
  const v1::Explanation::Step* step;
  size_t fingerprint;  // Of its kernel, notes and ops: all that the summary shows but the names.
};

// The first `length` launches, and the `copies` that follow them back to back.
struct Repeat {
  size_t folded() const { return length * copies; }

  size_t length = 1;
  size_t copies = 0;
};

// The repeat at the start of `launches` that folds the most of them away, if any is worth it.
Repeat FindRepeat(std::span<const Launch> launches) {
  Repeat best;
  for (size_t length = 1; length <= std::min(kMaxLayerLaunches, launches.size() / 2); ++length) {
    const auto end = std::ranges::mismatch(launches, launches.subspan(length), {},
                                           &Launch::fingerprint, &Launch::fingerprint);
    const Repeat repeat = {length, static_cast<size_t>(end.in1 - launches.begin()) / length};
    if (repeat.folded() > best.folded()) best = repeat;
  }
  return best.folded() >= kMinFoldedLaunches ? best : Repeat();
}

std::string Summarize(std::span<const Launch> launches) {
  std::string text;
  for (size_t next = 0; next < launches.size();) {
    const Repeat repeat = FindRepeat(launches.subspan(next));
    const size_t first = next;
    for (const Launch& launch : launches.subspan(first, repeat.length)) {
      const v1::Explanation::Step& step = *launch.step;
      absl::StrAppendFormat(&text, "%3d. %s: %s\n", ++next, step.kernel(),
                            absl::StrJoin(step.nodes(), ", "));
      for (const std::string& note : step.notes()) absl::StrAppend(&text, "       ", note, "\n");
    }
    if (repeat.copies == 0) continue;
    const std::string layer = repeat.length == 1
                                  ? absl::StrCat("launch ", next)
                                  : absl::StrCat("launches ", first + 1, " to ", next);
    next += repeat.folded();
    absl::StrAppendFormat(&text, " ... %d more %s of %s, up to %s\n", repeat.copies,
                          repeat.copies == 1 ? "repeat" : "repeats", layer,
                          *launches[next - 1].step->nodes().rbegin());
  }
  return text;
}

}  // namespace

v1::Explanation Explain(const Graph& graph, const Variant& variant) {
  v1::Explanation explanation;
  explanation.set_workspace_bytes(variant.workspace_bytes());
  std::vector<Launch> launches;
  for (const Choice& choice : variant.choices()) {
    v1::Explanation::Step& step = *explanation.add_steps();
    step.set_kernel(choice.kernel);
    step.mutable_notes()->Assign(choice.notes.begin(), choice.notes.end());
    size_t fingerprint = absl::HashOf(choice.kernel, choice.notes);
    for (const NodeId node : choice.nodes) {
      step.add_nodes(graph.NodeLabel(node));
      const v1::Node& op = graph.nodes()[node];
      fingerprint = absl::HashOf(fingerprint, op.op_case(), op.pointwise().mode());
    }
    if (choice.kernel != "view") launches.push_back({&step, fingerprint});
  }
  explanation.set_summary(launches.empty() ? "no kernel runs\n" : Summarize(launches));
  return explanation;
}

}  // namespace kernelwire
