// Times the C++ client against a running server, for the suites in bench/. Prints one JSON object.
//
//   kernelwire-bench-client --server=HOST:PORT [--low_latency] --calls=N REQUEST_FILE...
//   kernelwire-bench-client --server=HOST:PORT --upload_bytes=N
//
// A REQUEST_FILE holds a serialized ExecuteRequest. They are sent in rotation, and the outputs of
// each one's last reply are written to REQUEST_FILE.out, in the order of their names.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <future>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cpp/client.h"

ABSL_FLAG(std::string, server, "127.0.0.1:50051", "The server");
ABSL_FLAG(bool, low_latency, false, "The client's option of that name");
ABSL_FLAG(int, calls, 1000, "Calls in all. The first fifth only warms up");
ABSL_FLAG(int, threads, 1, "Threads, each with a connection of its own");
ABSL_FLAG(int, streams, 1, "Streams on each thread");
ABSL_FLAG(int, in_flight, 1, "Calls in flight on each stream");
ABSL_FLAG(int64_t, upload_bytes, 0, "Time uploads of this size instead of calls");
ABSL_FLAG(int, upload_connections, kernelwire::client::ClientOptions().upload_connections,
          "The client's option of that name");

namespace kernelwire::client {
namespace {

using Clock = std::chrono::steady_clock;
using Outputs = decltype(Result::outputs);

constexpr int kWarmUpShare = 5;
constexpr int kUploads = 3;

double Microseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

absl::StatusOr<Client> Connect() {
  return Client::Connect(absl::GetFlag(FLAGS_server),
                         {.call_timeout = absl::Minutes(1),
                          .low_latency = absl::GetFlag(FLAGS_low_latency),
                          .upload_connections = absl::GetFlag(FLAGS_upload_connections)});
}

struct Sample {
  Clock::time_point sent;
  Clock::time_point received;
};

// What one thread saw.
struct Log {
  std::vector<Sample> samples;
  std::vector<Outputs> last_outputs;  // Of each request.
  int64_t changed_replies = 0;        // Those that differ from the last reply to their request.
};

// Takes the streams in turn: receives one call, once the stream is full, and sends the next.
absl::StatusOr<Log> MakeCalls(const Client& client, std::span<const v1::ExecuteRequest> requests,
                              size_t calls) {
  struct Pending {
    size_t request;
    Clock::time_point sent;
  };
  std::vector<Stream> streams;
  while (std::ssize(streams) < absl::GetFlag(FLAGS_streams)) {
    ABSL_ASSIGN_OR_RETURN(Stream stream, client.OpenStream());
    streams.push_back(std::move(stream));
  }
  const size_t window = streams.size() * absl::GetFlag(FLAGS_in_flight);
  std::deque<Pending> pending;
  Log log;
  log.samples.reserve(calls);
  log.last_outputs.resize(requests.size());
  for (size_t turn = 0; turn < calls + window; ++turn) {
    Stream& stream = streams[turn % streams.size()];
    if (turn >= window) {
      ABSL_ASSIGN_OR_RETURN(Result result, stream.Receive());
      log.samples.push_back({pending.front().sent, Clock::now()});
      Outputs& last = log.last_outputs[pending.front().request];
      if (!last.empty() && last != result.outputs) ++log.changed_replies;
      last = std::move(result.outputs);
      pending.pop_front();
    }
    if (turn < calls) {
      pending.push_back({turn % requests.size(), Clock::now()});
      ABSL_RETURN_IF_ERROR(stream.Send(requests[pending.back().request]));
    }
  }
  return log;
}

void PrintTimes(std::vector<Sample> samples, int64_t changed_replies) {
  std::ranges::sort(samples, {}, &Sample::received);
  const std::span<const Sample> warm = std::span(samples).subspan(samples.size() / kWarmUpShare);
  std::vector<double> us;
  us.reserve(warm.size());
  for (const Sample& sample : warm) us.push_back(Microseconds(sample.received - sample.sent));
  std::ranges::sort(us);
  const double seconds = Microseconds(warm.back().received - warm.front().sent) / 1e6;
  absl::PrintF(
      R"({"median_us": %.2f, "p99_us": %.2f, "calls_per_second": %.1f, "changed_replies": %d})"
      "\n",
      us[us.size() / 2], us[us.size() * 99 / 100], static_cast<double>(us.size()) / seconds,
      changed_replies);
}

absl::Status TimeCalls(std::span<char* const> paths) {
  const int threads = absl::GetFlag(FLAGS_threads);
  const int calls = absl::GetFlag(FLAGS_calls);
  if (paths.empty() || calls < threads ||
      std::min({threads, absl::GetFlag(FLAGS_streams), absl::GetFlag(FLAGS_in_flight)}) < 1) {
    return absl::InvalidArgumentError("needs a request file, and a stream and a call per thread");
  }
  std::vector<v1::ExecuteRequest> requests;
  for (const char* path : paths) {
    std::ifstream file(path, std::ios::binary);
    if (!file || !requests.emplace_back().ParseFromIstream(&file)) {
      return absl::InvalidArgumentError(absl::StrCat("cannot read an ExecuteRequest from ", path));
    }
  }
  std::vector<Client> clients;
  while (std::ssize(clients) < threads) {
    ABSL_ASSIGN_OR_RETURN(Client client, Connect());
    clients.push_back(std::move(client));
  }
  std::vector<std::future<absl::StatusOr<Log>>> logs;
  logs.reserve(threads);
  for (const Client& client : clients) {
    logs.push_back(std::async(std::launch::async,
                              [&] { return MakeCalls(client, requests, calls / threads); }));
  }

  Log all;
  for (auto& future : logs) {
    ABSL_ASSIGN_OR_RETURN(Log log, future.get());
    all.samples.insert(all.samples.end(), log.samples.begin(), log.samples.end());
    all.changed_replies += log.changed_replies;
    if (!all.last_outputs.empty() && all.last_outputs != log.last_outputs) ++all.changed_replies;
    all.last_outputs = std::move(log.last_outputs);
  }
  for (size_t i = 0; i < paths.size(); ++i) {
    std::ofstream file(absl::StrCat(paths[i], ".out"), std::ios::binary);
    for (const auto& [key, tensor] : all.last_outputs[i]) file << tensor.bytes;
    if (!file.flush()) return absl::InternalError(absl::StrCat("cannot write ", paths[i], ".out"));
  }
  PrintTimes(std::move(all.samples), all.changed_replies);
  return absl::OkStatus();
}

// Every word differs, so a chunk in the wrong place shows.
absl::Status TimeUploads(int64_t size_bytes) {
  std::vector<int64_t> words(size_bytes / sizeof(int64_t));
  std::iota(words.begin(), words.end(), 1);
  const std::string_view bytes(reinterpret_cast<const char*>(words.data()),
                               words.size() * sizeof(int64_t));
  const HostTensor tensor{
      DataType::kInt64, {std::ssize(words)}, absl::MakeCordFromExternal(bytes, [] {})};

  ABSL_ASSIGN_OR_RETURN(const Client client, Connect());
  std::vector<double> us;
  while (us.size() < kUploads) {
    const Clock::time_point start = Clock::now();
    ABSL_ASSIGN_OR_RETURN(const ResidentTensor resident, client.Upload(tensor));
    us.push_back(Microseconds(Clock::now() - start));
    if (us.size() > 1) continue;  // Later ones may find the right bytes in reused memory.
    constexpr int64_t kPieceBytes = 64 << 20;
    for (int64_t offset = 0; offset < std::ssize(bytes); offset += kPieceBytes) {
      const std::string_view expected = bytes.substr(offset, kPieceBytes);
      ABSL_ASSIGN_OR_RETURN(const absl::Cord piece, resident.Read(offset, std::ssize(expected)));
      if (piece != expected) return absl::DataLossError("the tensor came back changed");
    }
  }
  const double first_us = us.front();
  std::ranges::sort(us);
  absl::PrintF("{\"median_us\": %.0f, \"first_us\": %.0f}\n", us[us.size() / 2], first_us);
  return absl::OkStatus();
}

}  // namespace
}  // namespace kernelwire::client

int main(int argc, char** argv) {
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  const int64_t upload_bytes = absl::GetFlag(FLAGS_upload_bytes);
  const absl::Status status = upload_bytes > 0
                                  ? kernelwire::client::TimeUploads(upload_bytes)
                                  : kernelwire::client::TimeCalls(std::span(words).subspan(1));
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "kernelwire-bench-client: " << status << '\n';
  return EXIT_FAILURE;
}
