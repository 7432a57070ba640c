#include "server/engine/models/model_dir.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "formats/errors.h"
#include "graph/validate/fault.h"
#include "server/engine/models/model_folder.h"
#include "utf8_validity.h"

namespace kernelwire {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<ModelFolder> Open(const fs::path& folder) {
  // Clients could not parse a reply that held it.
  if (!utf8_range::IsStructurallyValid(folder.filename().string())) {
    return Invalid("its name is not UTF-8");
  }
  return OpenModelFolder(folder);
}

absl::Status Load(const fs::path& folder, absl::StatusOr<ModelFolder> opened,
                  const ModelLoader::Followers& followers, ModelLoader& loader,
                  ModelRepository& models) {
  absl::StatusOr<std::shared_ptr<Model>> model =
      opened.ok() ? loader.Load(folder.filename(), *std::move(opened), followers) : opened.status();
  if (model.ok()) {
    models.Add(*model);
  } else {
    LOG(ERROR) << "model " << folder.filename().string()
               << " is not served: " << model.status().message();
  }
  return model.status();
}

void Count(const absl::StatusOr<ModelFolder>& folder, int sign, ModelLoader::Followers& followers) {
  if (!folder.ok()) return;
  if (folder->saved.has_generation()) followers.language_models += sign;
  for (const auto& [name, entry] : folder->entries) {
    followers.weight_bytes += sign * entry.bytes.size_bytes();
  }
}

absl::StatusOr<std::vector<fs::path>> ListModelFolders(const fs::path& directory) {
  std::error_code error;
  if (HoldsModel(directory)) {
    const fs::path folder = fs::absolute(directory / "", error).lexically_normal().parent_path();
    return std::vector{folder};
  }
  std::vector<fs::path> folders;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    // Saves in progress are hidden, and so is the bookkeeping of mounted volumes.
    const bool is_hidden = entry->path().filename().string().starts_with('.');
    std::error_code broken_link;
    if (!is_hidden && !entry->is_regular_file(broken_link)) folders.push_back(entry->path());
  }
  if (error)
    return Invalid("cannot list the models in ", directory.string(), ": ", error.message());
  std::ranges::sort(folders);
  return folders;
}

}  // namespace

absl::Status LoadModelDir(const fs::path& directory, ModelLoader& loader, ModelRepository& models,
                          const std::atomic<bool>& stopping) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<fs::path> folders, ListModelFolders(directory));
  if (folders.empty()) return Invalid("--model_dir=", directory.string(), " holds no saved model");
  ModelLoader::Followers followers = {};
  for (const fs::path& folder : folders) Count(Open(folder), 1, followers);
  for (const fs::path& folder : folders) {
    if (stopping) break;
    absl::StatusOr<ModelFolder> opened = Open(folder);
    Count(opened, -1, followers);
    Load(folder, std::move(opened), followers, loader, models).IgnoreError();
    ABSL_RETURN_IF_ERROR(loader.health());
  }
  if (stopping || !models.all().empty()) return absl::OkStatus();
  return Invalid("--model_dir=", directory.string(), " holds no model that can be served");
}

absl::Status LoadFromModelDir(const fs::path& directory, std::string_view name, ModelLoader& loader,
                              ModelRepository& models) {
  // The name is only ever compared, so it cannot lead out of the directory.
  for (const fs::path& folder : ListModelFolders(directory).value_or(std::vector<fs::path>())) {
    if (folder.filename().string() != name) continue;
    absl::Status loaded = Load(folder, Open(folder), {}, loader, models);
    if (loaded.ok()) return loaded;
    return Refuse(Reason::kModelNotLoaded, "model",
                  absl::StrCat("the model ", Quoted(name), " did not load: ", loaded.message()));
  }
  return Refuse(Reason::kModelNotFound, "model",
                absl::StrCat("the server's --model_dir has no folder named ", Quoted(name)));
}

}  // namespace kernelwire
