#include "server/engine/models/model_dir.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "formats/errors.h"
#include "server/engine/models/model_folder.h"
#include "utf8_validity.h"

namespace kernelwire {
namespace {

namespace fs = std::filesystem;

absl::Status LoadFolder(const fs::path& folder, ModelRepository& models) {
  // Clients could not parse a reply that held it.
  if (!utf8_range::IsStructurallyValid(folder.filename().string())) {
    return Invalid("its name is not UTF-8");
  }
  ABSL_ASSIGN_OR_RETURN(const ModelFolder opened, OpenModelFolder(folder));
  return models.Load(folder.filename(), opened.saved, opened.entries);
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

absl::Status LoadModelDir(const fs::path& directory, ModelRepository& models,
                          const Executor& executor, const std::atomic<bool>& stopping) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<fs::path> folders, ListModelFolders(directory));
  if (folders.empty()) return Invalid("--model_dir=", directory.string(), " holds no saved model");
  for (const fs::path& folder : folders) {
    if (stopping) break;
    if (const absl::Status loaded = LoadFolder(folder, models); !loaded.ok()) {
      LOG(ERROR) << "model " << folder.filename().string()
                 << " is not served: " << loaded.message();
    }
    ABSL_RETURN_IF_ERROR(executor.health());
  }
  if (stopping || !models.all().empty()) return absl::OkStatus();
  return Invalid("--model_dir=", directory.string(), " holds no model that can be served");
}

}  // namespace kernelwire
