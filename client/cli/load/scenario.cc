#include "client/cli/load/scenario.h"

#include <cmath>
#include <filesystem>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "formats/errors.h"
#include "formats/graphs/text.h"
#include "graph/validate/fault.h"

namespace kernelwire::cli::load {
namespace {

// Appends the words of a line, up to its comment.
void SplitWords(std::string_view line, std::vector<std::string>& words) {
  std::istringstream stream{std::string(line)};
  for (std::string word; (stream >> std::ws).peek() != '#' && stream >> std::quoted(word);) {
    words.push_back(word);
  }
}

// Makes each [NAME=]FILE relative to `folder`.
void Rebase(const std::filesystem::path& folder, std::vector<std::string>& files) {
  for (std::string& file : files) {
    const size_t begin = file.find('=') + 1;  // 0 without a name.
    file = file.substr(0, begin) + (folder / file.substr(begin)).string();
  }
}

absl::StatusOr<WorkloadSpec> ParseLine(const std::vector<std::string>& words,
                                       const std::filesystem::path& folder) {
  WorkloadSpec line;
  if (!absl::SimpleAtod(words[0], &line.weight) || !std::isnormal(line.weight) || line.weight < 0) {
    return Invalid("a line starts with its weight, a positive number, not ", Quoted(words[0]));
  }
  Arguments& arguments = line.arguments;
  ABSL_ASSIGN_OR_RETURN(arguments, ParseScenarioLine({words.begin() + 1, words.end()}));
  if (arguments.model.empty()) arguments.graph_path = folder / arguments.graph_path;
  Rebase(folder, arguments.inputs);
  Rebase(folder, arguments.load.expected);
  return line;
}

absl::StatusOr<std::vector<WorkloadSpec>> ReadFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  text += '\n';  // Ends a last line that is continued.
  std::vector<WorkloadSpec> lines;
  std::vector<std::string> words;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    SplitWords(line, words);
    if (words.empty()) continue;
    if (words.back().ends_with('\\')) {
      words.back().pop_back();
      if (words.back().empty()) words.pop_back();
      continue;
    }
    absl::StatusOr<WorkloadSpec> parsed = ParseLine(std::exchange(words, {}), path.parent_path());
    if (!parsed.ok()) return About(absl::StrCat(path.string(), ":", number), parsed.status());
    lines.push_back(*std::move(parsed));
  }
  if (lines.empty()) return Invalid(path.string(), ": the scenario names no call");
  return lines;
}

}  // namespace

absl::StatusOr<std::vector<WorkloadSpec>> ReadScenario(const Arguments& arguments) {
  const Options& options = arguments.load;
  if (options.scenario.empty()) return std::vector<WorkloadSpec>{{.arguments = arguments}};
  if (!arguments.model.empty() || !arguments.inputs.empty() || !arguments.scalars.empty() ||
      arguments.convert || !options.resident.empty() || !options.ranges.empty() ||
      !options.expected.empty() || options.variants != Options().variants) {
    return Invalid("with --scenario, what to send goes in its lines; only --size overrides them");
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<WorkloadSpec> lines, ReadFile(options.scenario));
  for (const auto& [name, size] : arguments.sizes) {
    bool is_used = false;
    for (WorkloadSpec& line : lines) {
      if (!line.arguments.sizes.contains(name)) continue;
      line.arguments.sizes[name] = size;
      is_used = true;
    }
    if (!is_used) return Invalid("no line of ", options.scenario, " has --size ", name);
  }
  return lines;
}

}  // namespace kernelwire::cli::load
