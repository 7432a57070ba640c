#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"

namespace kernelwire {

// A range of a file, which is read when it is asked for. Copies and slices share the open file, so
// renaming another over it changes nothing. Once it has been written to or cut short, reading is an
// error, where touching a mapping would be a SIGBUS. Thread-safe.
class FileRange {
 public:
  // All of a regular file that is not empty.
  static absl::StatusOr<FileRange> Open(const std::filesystem::path& path);
  static FileRange InMemory(absl::Cord bytes);

  int64_t size_bytes() const { return size_bytes_; }

  // At most `size_bytes`, from `offset_bytes` on.
  FileRange Slice(int64_t offset_bytes, int64_t size_bytes = INT64_MAX) const;

  absl::StatusOr<absl::Cord> Read() const { return source_(offset_bytes_, size_bytes_); }

 private:
  using Source = std::function<absl::StatusOr<absl::Cord>(int64_t offset, int64_t size)>;

  FileRange(Source source, int64_t offset_bytes, int64_t size_bytes)
      : source_(std::move(source)), offset_bytes_(offset_bytes), size_bytes_(size_bytes) {}

  Source source_;
  int64_t offset_bytes_;
  int64_t size_bytes_;
};

// A failure or a crash leaves what was at `path` as it was. The file keeps its permissions, and a
// symbolic link its target.
absl::Status ReplaceFile(const std::filesystem::path& path, const absl::Cord& bytes);

}  // namespace kernelwire
