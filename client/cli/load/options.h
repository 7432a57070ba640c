#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace kernelwire::cli::load {

// The options that only `load` takes. The help text in ../arguments.cc describes each.
struct Options {
  // What to send.
  std::string scenario;
  std::vector<std::string> resident;
  std::map<std::string, std::string> ranges;
  std::vector<std::string> expected;
  int variants = 8;
  int64_t seed = 0;
  bool generate = false;
  std::string bound_plan_id;
  int vocabulary = 0;
  int prompt_tokens = 128;
  int shared_tokens = 0;
  int new_tokens = 128;

  // How to send it.
  std::vector<int> concurrencies;
  std::vector<double> rates;
  bool even_arrivals = false;
  absl::Duration warmup = absl::Seconds(1);
  absl::Duration duration = absl::Seconds(5);
  int connections = 4;
  int streams = 0;
  double cancel_percent = 0;

  // What to make of the answers.
  double check_percent = 10;
  double tolerance = 0.01;
  std::string report;
  std::string plot;
};

}  // namespace kernelwire::cli::load
