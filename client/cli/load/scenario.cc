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
#include "formats/graphs/text.h"
#include "formats/tensors/errors.h"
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

absl::StatusOr<Ingredient> ParseLine(std::vector<std::string> words,
                                     const std::filesystem::path& folder) {
  Ingredient line;
  if (!absl::SimpleAtod(words[0], &line.weight) || !std::isnormal(line.weight) || line.weight < 0) {
    return Invalid("a line starts with its weight, a positive number, not ", Quoted(words[0]));
  }
  static const Command kLine = {.name = "a scenario's line",
                                .takes_graph = true,
                                .options = {"model", "input", "scalar", "size", "convert",
                                            "resident", "range", "expect", "variants"}};
  words[0] = kLine.name;
  std::vector<char*> argv = {words[0].data()};
  for (std::string& word : words) argv.push_back(word.data());
  Arguments& arguments = line.arguments;
  ABSL_ASSIGN_OR_RETURN(arguments,
                        ParseArguments({&kLine, 1}, static_cast<int>(argv.size()), argv.data()));
  if (arguments.model.empty()) arguments.graph_path = folder / arguments.graph_path;
  Rebase(folder, arguments.inputs);
  Rebase(folder, arguments.load.expected);
  return line;
}

absl::StatusOr<std::vector<Ingredient>> ReadFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  text += '\n';  // Ends a last line that is continued.
  std::vector<Ingredient> lines;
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
    absl::StatusOr<Ingredient> parsed = ParseLine(std::exchange(words, {}), path.parent_path());
    if (!parsed.ok()) return About(absl::StrCat(path.string(), ":", number), parsed.status());
    lines.push_back(*std::move(parsed));
  }
  if (lines.empty()) return Invalid(path.string(), ": the scenario names no call");
  return lines;
}

}  // namespace

absl::StatusOr<std::vector<Ingredient>> ReadScenario(const Arguments& arguments) {
  const Options& options = arguments.load;
  if (options.scenario.empty()) return std::vector<Ingredient>{{.arguments = arguments}};
  if (!arguments.model.empty() || !arguments.inputs.empty() || !arguments.scalars.empty() ||
      arguments.convert || !options.resident.empty() || !options.ranges.empty() ||
      !options.expected.empty() || options.variants != Options().variants) {
    return Invalid("with --scenario, what to send goes in its lines; only --size overrides them");
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<Ingredient> lines, ReadFile(options.scenario));
  for (const auto& [name, size] : arguments.sizes) {
    bool is_used = false;
    for (Ingredient& line : lines) {
      if (!line.arguments.sizes.contains(name)) continue;
      line.arguments.sizes[name] = size;
      is_used = true;
    }
    if (!is_used) return Invalid("no line of ", options.scenario, " has --size ", name);
  }
  return lines;
}

}  // namespace kernelwire::cli::load
