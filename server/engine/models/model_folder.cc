#include "server/engine/models/model_folder.h"

#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "formats/errors.h"
#include "formats/graphs/json_message.h"
#include "formats/graphs/text.h"
#include "formats/tensors/files.h"
#include "formats/tensors/safetensors.h"
#include "graph/validate/fault.h"
#include "server/engine/models/sha256.h"

namespace kernelwire {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 2;
constexpr std::string_view kModelFile = "model.json";
constexpr std::string_view kWeightsFile = "weights.safetensors";
// Only a folder that is saved over without a pause uses them all.
constexpr int kMaxAttempts = 100;

absl::Status CheckSha256(std::string_view text, const v1::SavedModel& saved) {
  if (saved.format_version() == 1 && saved.sha256().empty()) return absl::OkStatus();
  const std::string found = Sha256::Of(
      absl::StrReplaceAll(text, {{saved.sha256(), ""}, {" ", ""}, {"\t", ""}, {"\n", ""}}));
  if (found == saved.sha256()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      "it does not match its checksum, so it is damaged or was edited; its sha256 is now ", found));
}

// The version comes first, since another one may give a field another meaning.
absl::StatusOr<v1::SavedModel> ParseModel(absl::Cord bytes) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes.Flatten()));
  v1::SavedModelHeader header;
  ABSL_RETURN_IF_ERROR(ParseJsonMessage(text, header, UnknownFields::kIgnore));
  if (header.format_version() < 1 || header.format_version() > kFormatVersion) {
    return Invalid("format_version is ", header.format_version(), ", and this server reads 1 to ",
                   kFormatVersion,
                   header.format_version() > kFormatVersion ? "; use a newer server" : "");
  }
  v1::SavedModel saved;
  ABSL_RETURN_IF_ERROR(ParseJsonMessage(text, saved));
  ABSL_RETURN_IF_ERROR(CheckSha256(text, saved));
  return saved;
}

absl::StatusOr<absl::Cord> ReadModelFile(const fs::path& folder) {
  ABSL_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(folder / kModelFile));
  return file.Read();
}

// A save gives the weights their usual name last, and may have been killed before that.
absl::StatusOr<FileRange> OpenWeightsFile(const fs::path& folder, const v1::SavedModel& saved) {
  absl::StatusOr<FileRange> pending =
      FileRange::Open(folder / absl::StrCat("weights.", saved.sha256(), ".safetensors"));
  if (!absl::IsNotFound(pending.status())) return pending;
  return FileRange::Open(folder / kWeightsFile);
}

// Likewise.
absl::StatusOr<std::string> ReadFurtherFile(const fs::path& folder, const std::string& name,
                                            const v1::SavedModel& saved) {
  if (name.empty() || name.starts_with('.') || name.find_first_of({'/', '\0'}) != name.npos) {
    return Invalid("file_sha256 has ", Quoted(name), ", which is no plain file name");
  }
  const std::string& sha256 = saved.file_sha256().at(name);
  if (sha256 == Sha256::Of("")) return "";
  absl::StatusOr<FileRange> file =
      FileRange::Open(folder / absl::StrCat(name, ".", saved.sha256(), ".pending"));
  if (absl::IsNotFound(file.status())) file = FileRange::Open(folder / name);
  ABSL_RETURN_IF_ERROR(file.status());
  ABSL_ASSIGN_OR_RETURN(absl::Cord bytes, file->Read());
  if (Sha256::Of(bytes.Flatten()) == sha256) return std::string(bytes);
  return absl::DataLossError(
      absl::StrCat(name, " does not match its checksum, so it is damaged or was edited"));
}

absl::StatusOr<std::map<std::string, std::string>> ReadFurtherFiles(const fs::path& folder,
                                                                    const v1::SavedModel& saved) {
  std::map<std::string, std::string> files;
  for (const auto& [name, sha256] : saved.file_sha256()) {
    ABSL_ASSIGN_OR_RETURN(files[name], ReadFurtherFile(folder, name, saved));
  }
  return files;
}

absl::StatusOr<WeightEntries> FindEntries(const FileRange& file, const v1::SavedModel& saved) {
  const auto tensors = ParseSafetensors(file);
  if (!tensors.ok()) return About(kWeightsFile, tensors.status());
  WeightEntries entries;
  for (const v1::SavedModel::Weight& weight : saved.weights()) {
    const auto found = tensors->find(weight.entry());
    if (found == tensors->end()) return Invalid(kWeightsFile, " has no ", Quoted(weight.entry()));
    if (!found->second.ok()) return About(kWeightsFile, found->second.status());
    entries.emplace(found->first, *found->second);
  }
  return entries;
}

}  // namespace

bool HoldsModel(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / kModelFile, ignored);
}

absl::StatusOr<ModelFolder> OpenModelFolder(const fs::path& folder) {
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    ABSL_ASSIGN_OR_RETURN(const absl::Cord before, ReadModelFile(folder));
    absl::StatusOr<v1::SavedModel> saved = ParseModel(before);
    if (!saved.ok()) return About(kModelFile, saved.status());
    ABSL_ASSIGN_OR_RETURN(const FileRange weights, OpenWeightsFile(folder, *saved));
    auto files = ReadFurtherFiles(folder, *saved);
    ABSL_ASSIGN_OR_RETURN(const absl::Cord after, ReadModelFile(folder));
    if (after != before) continue;  // The weights may be the next model's.
    ABSL_RETURN_IF_ERROR(files.status());
    ABSL_ASSIGN_OR_RETURN(WeightEntries entries, FindEntries(weights, *saved));
    return ModelFolder{*std::move(saved), std::move(entries), *std::move(files)};
  }
  return absl::AbortedError(absl::StrCat(kModelFile, " keeps being replaced"));
}

}  // namespace kernelwire
