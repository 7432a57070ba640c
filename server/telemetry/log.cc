#include "server/telemetry/log.h"

#include <poll.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <optional>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/log_entry.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

namespace kernelwire {
namespace {

constexpr size_t kMaxValueBytes = 2048;

std::string WithoutSecrets(std::string text) {
  static const absl::NoDestructor<RE2> kSecret(
      R"(((?i:bearer) +)\S{16,}|((?:lease|tensor|bound)-)[0-9a-f]{8,})", RE2::Latin1);
  RE2::GlobalReplace(&text, *kSecret, R"(\1\2[redacted])");
  return text;
}

// In printable ASCII, so that no terminal or line splitter can misread it.
std::string JsonString(std::string_view text, size_t max_bytes) {
  const nlohmann::json value =
      absl::StrCat(text.substr(0, max_bytes), text.size() > max_bytes ? "..." : "");
  return value.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true,
                    nlohmann::json::error_handler_t::replace);
}

// At most PIPE_BUF bytes, which a pipe takes in one piece.
std::string Line(absl::LogSeverity severity, Log::Fields fields, int64_t suppressed) {
  for (auto& [key, value] : fields) value = WithoutSecrets(std::move(value));
  const std::string start = absl::StrCat(
      R"({"time":")", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone()),
      R"(","level":")", absl::AsciiStrToLower(absl::LogSeverityName(severity)), R"(")");
  for (size_t max_bytes = kMaxValueBytes;; max_bytes /= 2) {
    std::string line = start;
    for (const auto& [key, value] : fields) {
      absl::StrAppend(&line, R"(,")", key, R"(":)", JsonString(value, max_bytes));
    }
    if (suppressed > 0) absl::StrAppend(&line, R"(,"suppressed":)", suppressed);
    line += "}\n";
    if (line.size() <= PIPE_BUF) return line;
  }
}

// Polls first, because O_NONBLOCK would also change stderr for the processes that share it.
bool TryWrite(std::string_view line) {
  pollfd target{.fd = STDERR_FILENO, .events = POLLOUT};
  return poll(&target, 1, /*timeout=*/0) == 1 && target.revents == POLLOUT &&
         write(STDERR_FILENO, line.data(), line.size()) == std::ssize(line);
}

}  // namespace

Log::Log(absl::LogSeverity level) : level_(level) {
  std::signal(SIGPIPE, SIG_IGN);  // The reader may go away.
  absl::AddLogSink(this);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
}

Log::~Log() { absl::RemoveLogSink(this); }

void Log::Write(absl::LogSeverity severity, RateLimit& limit, absl::FunctionRef<Fields()> fields) {
  if (severity < level_) return;
  const std::optional<int64_t> suppressed = limit.Pass();
  if (!suppressed) return;
  const std::string line = Line(severity, fields(), *suppressed);
  const absl::MutexLock lock(stderr_mutex_);
  if (!TryWrite(line)) ++dropped_lines_;
}

void Log::Send(const absl::LogEntry& entry) {
  const std::string source = absl::StrCat(entry.source_basename(), ":", entry.source_line());
  Write(entry.log_severity(), LimitFor(source), [&] {
    Fields fields = {{"message", std::string(entry.text_message())}, {"source", source}};
    if (!entry.stacktrace().empty()) fields.emplace_back("stack", entry.stacktrace());
    return fields;
  });
}

RateLimit& Log::LimitFor(const std::string& source) {
  const absl::MutexLock lock(limits_mutex_);
  return limits_[source];
}

}  // namespace kernelwire
