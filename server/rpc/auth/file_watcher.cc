#include "server/rpc/auth/file_watcher.h"

#include <algorithm>
#include <filesystem>
#include <stop_token>
#include <system_error>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "formats/graphs/text.h"

namespace kernelwire {
namespace {

constexpr absl::Duration kReadPeriod = absl::Seconds(1);
// For an editor or a shell's `>` to finish. Meanwhile the file may be missing, empty or cut short.
constexpr absl::Duration kSettleTime = absl::Milliseconds(250);

bool IsRegularFile(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

// A process that is out of descriptors or memory has learned nothing about the file.
bool IsInconclusive(const absl::StatusOr<std::string>& content) {
  return absl::IsResourceExhausted(content.status());
}

}  // namespace

FileContents ReadFiles(const std::vector<std::string>& paths) {
  FileContents contents;
  for (const std::string& path : paths) contents.push_back(ReadFileBytes(path));
  return contents;
}

std::jthread WatchFiles(std::vector<std::string> paths, FileContents known,
                        std::function<void(const FileContents&)> on_change) {
  if (!std::ranges::all_of(paths, IsRegularFile)) return {};
  return std::jthread([paths = std::move(paths), known = std::move(known),
                       on_change = std::move(on_change)](const std::stop_token& stop) mutable {
    absl::Notification stopped;
    const std::stop_callback on_stop(stop, [&stopped] { stopped.Notify(); });
    while (!stopped.WaitForNotificationWithTimeout(kReadPeriod)) {
      FileContents seen = ReadFiles(paths);
      if (seen == known || std::ranges::any_of(seen, IsInconclusive)) continue;
      if (stopped.WaitForNotificationWithTimeout(kSettleTime) || ReadFiles(paths) != seen) continue;
      known = std::move(seen);
      on_change(known);
    }
  });
}

}  // namespace kernelwire
