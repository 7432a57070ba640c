#include "formats/tensors/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <system_error>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "formats/errors.h"

namespace kernelwire {
namespace {

struct OpenFile {
  explicit OpenFile(const std::filesystem::path& path)
      : path(path.string()),
        descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}  // It may be a pipe.
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }

  const std::string path;
  const int descriptor;
};

bool HasChanged(const OpenFile& file, const struct stat& opened) {
  struct stat now = {};
  return fstat(file.descriptor, &now) != 0 || now.st_size != opened.st_size ||
         now.st_mtim.tv_sec != opened.st_mtim.tv_sec ||
         now.st_mtim.tv_nsec != opened.st_mtim.tv_nsec;
}

absl::StatusOr<absl::Cord> ReadAt(const OpenFile& file, const struct stat& opened, int64_t offset,
                                  int64_t size) {
  std::unique_ptr<char[]> buffer(new (std::nothrow) char[size]);
  if (buffer == nullptr) return absl::ErrnoToStatus(ENOMEM, file.path);
  int64_t done = 0;
  while (done < size) {
    const ssize_t count = pread(file.descriptor, &buffer[done], size - done, offset + done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, file.path);
    done += std::max<ssize_t>(count, 0);
  }
  if (done < size || HasChanged(file, opened)) {
    return absl::DataLossError(absl::StrCat(file.path, " changed while it was being read"));
  }
  const std::string_view bytes(buffer.get(), size);
  return absl::MakeCordFromExternal(bytes, [owner = std::move(buffer)] {});
}

}  // namespace

absl::StatusOr<FileRange> FileRange::Open(const std::filesystem::path& path) {
  const auto file = std::make_shared<const OpenFile>(path);
  struct stat info = {};
  if (file->descriptor < 0 || fstat(file->descriptor, &info) != 0) {
    return absl::ErrnoToStatus(errno, file->path);
  }
  if (!S_ISREG(info.st_mode)) return Invalid(file->path, ": not a regular file");
  if (info.st_size == 0) return Invalid(file->path, ": the file is empty");
  const auto read = [file, info](int64_t offset, int64_t size) {
    return ReadAt(*file, info, offset, size);
  };
  return FileRange(read, 0, info.st_size);
}

FileRange FileRange::InMemory(absl::Cord bytes) {
  const int64_t size_bytes = std::ssize(bytes);
  auto read = [bytes = std::move(bytes)](int64_t offset, int64_t size) {
    return bytes.Subcord(offset, size);
  };
  return {std::move(read), 0, size_bytes};
}

FileRange FileRange::Slice(int64_t offset_bytes, int64_t size_bytes) const {
  const int64_t skipped_bytes = std::min(offset_bytes, size_bytes_);
  return {source_, offset_bytes_ + skipped_bytes,
          std::min(size_bytes, size_bytes_ - skipped_bytes)};
}

absl::Status ReplaceFile(const std::filesystem::path& path, const absl::Cord& bytes) {
  const auto failure = [&path] {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
  };
  std::error_code is_new;
  std::filesystem::path target = std::filesystem::canonical(path, is_new);
  if (is_new) target = path;
  struct stat old = {};
  const bool replaces = stat(target.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) return Invalid(path.string(), ": not a regular file");

  const std::string partial = absl::StrCat(target.string(), ".", getpid(), ".partial");
  std::FILE* file = std::fopen(partial.c_str(), "wbe");
  if (file == nullptr) return failure();
  const auto write = [file](std::string_view chunk) {
    return std::fwrite(chunk.data(), 1, chunk.size(), file) == chunk.size();
  };
  const bool is_whole = (!replaces || fchmod(fileno(file), old.st_mode & ACCESSPERMS) == 0) &&
                        absl::c_all_of(bytes.Chunks(), write) && std::fflush(file) == 0 &&
                        fsync(fileno(file)) == 0;
  absl::Status status = is_whole ? absl::OkStatus() : failure();
  if (std::fclose(file) != 0) status.Update(failure());
  if (status.ok() && std::rename(partial.c_str(), target.c_str()) != 0) status = failure();
  if (!status.ok()) std::remove(partial.c_str());
  return status;
}

}  // namespace kernelwire
