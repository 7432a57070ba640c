#include "server/rpc/auth/token_file.h"

#include <algorithm>
#include <vector>

#include "absl/log/log.h"
#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/engine/models/sha256.h"
#include "server/rpc/auth/file_watcher.h"

namespace kernelwire {
namespace {

constexpr size_t kMaxLineBytes = 4096;  // gRPC takes 8 KiB of metadata.
constexpr size_t kMaxTenantBytes = 256;
constexpr size_t kMinTokenBytes = 16;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Returns what is wrong with a line, or nothing.
std::string Complaint(std::string_view line, const std::vector<std::string_view>& words) {
  if (line.size() > kMaxLineBytes)
    return absl::StrCat("it is longer than ", kMaxLineBytes, " bytes");
  for (const std::string_view word : words) {
    if (!std::ranges::all_of(word, absl::ascii_isgraph)) {
      return "a character is not printable ASCII; if the file is UTF-16, save it as UTF-8";
    }
  }
  if (words.size() != 2) {
    return absl::StrCat("expected two words, TENANT TOKEN, and found ", words.size());
  }
  if (words[0].size() > kMaxTenantBytes) {
    return absl::StrCat("the tenant is longer than ", kMaxTenantBytes, " characters");
  }
  if (words[1].size() < kMinTokenBytes) {
    return absl::StrCat("the token, which comes second, is shorter than ", kMinTokenBytes,
                        " characters; `openssl rand -hex 32` makes a good one");
  }
  return "";
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenFile>> TokenFile::Open(std::string path) {
  auto file = absl::WrapUnique(new TokenFile(std::move(path)));
  const FileContents contents = ReadFiles({file->path_});
  Parsed parsed = file->Parse(contents[0]);
  if (!parsed.faults.empty()) return absl::InvalidArgumentError(parsed.faults.front());
  if (parsed.grants.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--token_file=%s holds no token; expected lines of TENANT TOKEN", file->path_));
  }
  file->Replace(std::move(parsed.grants));
  file->watcher_ =
      WatchFiles({file->path_}, contents,
                 [&file = *file](const FileContents& changed) { file.Reload(changed[0]); });
  return file;
}

std::optional<Identity> TokenFile::Find(std::string_view token) const {
  const std::string digest = Sha256::Of(token);
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = grants_.find(digest);
  if (found == grants_.end()) return std::nullopt;
  return Identity{found->second.tenant, found->second.revocation.get_token()};
}

// The file is not decoded as a whole, since one stray byte would then lock every tenant out.
TokenFile::Parsed TokenFile::Parse(const absl::StatusOr<std::string>& content) const {
  if (!content.ok()) return {.faults = {absl::StrCat("--token_file=", content.status().message())}};

  Parsed parsed;
  std::vector<std::string> ambiguous;
  const std::string text = absl::StrReplaceAll(*content, {{"\r\n", "\n"}, {"\r", "\n"}});
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string_view> words = absl::StrSplit(
        absl::StripPrefix(line, kByteOrderMark), absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    std::string complaint = Complaint(line, words);
    if (complaint.empty()) {
      const auto [grant, is_new] =
          parsed.grants.try_emplace(Sha256::Of(words[1]), Grant{.tenant = std::string(words[0])});
      if (is_new) continue;
      if (grant->second.tenant != words[0]) ambiguous.push_back(grant->first);
      complaint = "the token is on an earlier line too";
    }
    parsed.faults.push_back(
        absl::StrFormat("--token_file=%s, line %d: %s", path_, number, complaint));
  }
  for (const std::string& digest : ambiguous) parsed.grants.erase(digest);
  return parsed;
}

void TokenFile::Replace(Grants grants) {
  std::vector<std::stop_source> revocations;
  {
    const absl::MutexLock lock(mutex_);
    for (const auto& [digest, old] : grants_) {
      const auto kept = grants.find(digest);
      if (kept != grants.end() && kept->second.tenant == old.tenant) {
        kept->second.revocation = old.revocation;
      } else {
        revocations.push_back(old.revocation);
      }
    }
    grants_.swap(grants);
  }
  for (const std::stop_source& revocation : revocations) revocation.request_stop();
}

void TokenFile::Reload(const absl::StatusOr<std::string>& content) {
  Parsed parsed = Parse(content);
  const size_t count = parsed.grants.size();
  Replace(std::move(parsed.grants));
  if (!parsed.faults.empty()) {
    LOG(ERROR) << parsed.faults.front()
               << "; only sound lines are in force; faults in all: " << parsed.faults.size();
  }
  LOG(INFO) << "--token_file changed; tokens now: " << count;
}

}  // namespace kernelwire
