#include "client/cli/load/options.h"

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "formats/tensors/errors.h"
#include "graph/validate/fault.h"

namespace kernelwire::cli::load {
namespace {

constexpr absl::Duration kLongestStep = absl::Hours(24 * 30);

// The text of one option, as each kind of value.
struct Value {
  template <typename Number>
  absl::Status To(Number& number, std::type_identity_t<Number> least,
                  std::type_identity_t<Number> most) const {
    bool is_number = false;
    if constexpr (std::is_integral_v<Number>) {
      is_number = absl::SimpleAtoi(text, &number);
    } else {
      is_number = absl::SimpleAtod(text, &number);
    }
    if (is_number && number >= least && number <= most) return absl::OkStatus();
    return Invalid("--", name, " takes ", std::is_integral_v<Number> ? "integers" : "numbers",
                   " from ", least, " to ", most, ", not ", Quoted(text));
  }

  template <typename Number>
  absl::Status ToList(std::vector<Number>& numbers, Number least, Number most) const {
    for (const std::string_view item : absl::StrSplit(text, ',')) {
      ABSL_RETURN_IF_ERROR((Value{name, item}.To(numbers.emplace_back(), least, most)));
    }
    return absl::OkStatus();
  }

  absl::Status ToDuration(absl::Duration& duration, absl::Duration least) const {
    if (absl::ParseDuration(text, &duration) && duration >= least && duration <= kLongestStep) {
      return absl::OkStatus();
    }
    return Invalid("--", name, " takes a duration from ", least, " to ", kLongestStep,
                   ", such as 30s, not ", Quoted(text));
  }

  std::string_view name;
  std::string_view text;
};

}  // namespace

absl::Status Options::Set(std::string_view name, std::string_view value) {
  const Value given{name, value};
  if (name == "variants") return given.To(variants, 1, 4096);
  if (name == "seed") return given.To(seed, 0, std::numeric_limits<uint32_t>::max());
  if (name == "concurrency") return given.ToList(concurrencies, 1, 100'000);
  if (name == "rate") return given.ToList(rates, 0.001, 1e7);
  if (name == "warmup") return given.ToDuration(warmup, absl::ZeroDuration());
  if (name == "duration") return given.ToDuration(duration, absl::Milliseconds(1));
  if (name == "connections") return given.To(connections, 1, 256);
  if (name == "streams") return given.To(streams, 0, 256);
  if (name == "cancel_percent") return given.To(cancel_percent, 0, 100);
  if (name == "check_percent") return given.To(check_percent, 0, 100);
  if (name == "tolerance") return given.To(tolerance, 0, 1);

  if (name == "range") {
    const size_t equals = value.rfind('=');
    if (equals == std::string_view::npos) {
      return Invalid("--range takes NAME=LOW[:HIGH], not ", Quoted(value));
    }
    const std::string_view input = value.substr(0, equals);
    if (!ranges.emplace(input, value.substr(equals + 1)).second) {
      return Invalid("--range repeats ", input);
    }
  }
  if (name == "scenario") scenario = value;
  if (name == "resident") resident.emplace_back(value);
  if (name == "expect") expected.emplace_back(value);
  if (name == "report") report = value;
  if (name == "plot") plot = value;
  even_arrivals |= name == "even_arrivals";
  return absl::OkStatus();
}

absl::Status Options::Check() const {
  if (!rates.empty() && !concurrencies.empty()) {
    return Invalid("give --rate for an open loop or --concurrency for a closed one, not both");
  }
  if (even_arrivals && rates.empty()) return Invalid("--even_arrivals needs --rate");
  if (cancel_percent > 0 && streams > 0) {
    return Invalid("--cancel_percent needs unary calls: a call on a stream cannot be cancelled");
  }
  if (!report.empty() && !report.ends_with(".json")) return Invalid("--report takes a .json file");
  if (!plot.empty() && !plot.ends_with(".svg")) return Invalid("--plot takes a .svg file");
  return absl::OkStatus();
}

}  // namespace kernelwire::cli::load
