#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/load/tally.h"

namespace kernelwire::cli::load {

struct StepResult {
  double PerSecond(int64_t count) const {
    return measured > Seconds() ? static_cast<double>(count) / measured.count() : 0;
  }

  // One of the two is 0.
  int concurrency = 0;
  double rate = 0;

  Seconds measured{};
  double generator_cores = 0;  // This process's CPU time, as a share of the step's time.
  Tally total;
  std::vector<Tally> by_workload;
};

struct Results {
  std::string title;
  std::string server;
  std::string device;
  int connections = 0;
  int streams = 0;
  bool generates = false;
  std::vector<std::string> workloads;
  std::vector<StepResult> steps;
  std::string stopped_because;  // Empty if every step ran to its end.
};

// "16 callers" or "2000/s".
std::string LevelOf(const StepResult& step);
// "NVIDIA H100, 4 connections, unary calls".
std::string SetupOf(const Results& results);

std::string ToTable(const Results& results);
std::string ToJson(const Results& results);
// Latency against throughput.
std::string ToSvg(const Results& results);

}  // namespace kernelwire::cli::load
