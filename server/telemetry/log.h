#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/log_severity.h"
#include "absl/base/thread_annotations.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/log/log_sink.h"
#include "absl/synchronization/mutex.h"
#include "server/telemetry/rate_limit.h"

namespace kernelwire {

// The server's log: one JSON object a line on stderr. While it exists, it also takes every LOG
// statement in the process, gRPC's included. Thread-safe.
//
// Values may hold any bytes. They are escaped, cut short, and cleared of tokens and resource ids.
// A line that stderr cannot take at once is dropped, so nothing waits for the log's reader.
class Log final : private absl::LogSink {
 public:
  using Fields = std::vector<std::pair<std::string_view, std::string>>;

  explicit Log(absl::LogSeverity level);
  ~Log() override;

  // Calls `fields` only for a line that the level and `limit` let pass.
  void Write(absl::LogSeverity severity, RateLimit& limit, absl::FunctionRef<Fields()> fields);

  // Lines that stderr had no room for.
  int64_t dropped_lines() const { return dropped_lines_; }

 private:
  void Send(const absl::LogEntry& entry) override;
  RateLimit& LimitFor(const std::string& source);

  const absl::LogSeverity level_;
  std::atomic<int64_t> dropped_lines_ = 0;
  absl::Mutex stderr_mutex_;
  absl::Mutex limits_mutex_;
  absl::node_hash_map<std::string, RateLimit> limits_ ABSL_GUARDED_BY(limits_mutex_);
};

}  // namespace kernelwire
