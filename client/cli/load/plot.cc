// Draws latency, on a logarithmic axis, against the rate of good answers or of tokens.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cli/load/results.h"

namespace kernelwire::cli::load {
namespace {

// In pixels.
constexpr double kWidth = 760, kHeight = 480;
constexpr double kLeft = 76, kRight = 716, kTop = 84, kBottom = 416;

constexpr char kInk[] = "#222222", kFaintInk[] = "#666666", kGrid[] = "#e3e3e3";

struct Curve {
  std::string_view name;
  Histogram Tally::* times;
  double quantile;
  std::string_view color;
};
// From the bottom up. The colors differ for color-blind eyes too.
constexpr std::array kCallCurves = {Curve{"p50", &Tally::latency, 0.5, "#0072b2"},
                                    Curve{"p99", &Tally::latency, 0.99, "#d55e00"}};
constexpr std::array kTokenCurves = {
    Curve{"Between tokens p50", &Tally::between_tokens, 0.5, "#0072b2"},
    Curve{"p99", &Tally::between_tokens, 0.99, "#56b4e9"},
    Curve{"First token p50", &Tally::first_token, 0.5, "#d55e00"},
    Curve{"p99", &Tally::first_token, 0.99, "#e69f00"}};

// What a plot shows.
struct Subject {
  std::string_view throughput_name;
  int64_t Tally::* count;
  std::span<const Curve> curves;
};
constexpr Subject kCalls = {"Good answers per second", &Tally::good_answers, kCallCurves};
constexpr Subject kTokens = {"Output tokens per second", &Tally::output_tokens, kTokenCurves};

// The round numbers ..., 0.5, 1, 2, 5, 10, ..., with 1 at index 0.
double RoundNumber(int index) {
  const int decade = static_cast<int>(std::floor(index / 3.0));
  return std::array{1, 2, 5}[index - 3 * decade] * std::pow(10.0, decade);
}

// Of the first round number that is at least `value`.
int IndexAbove(double value) {
  int index = 3 * static_cast<int>(std::floor(std::log10(value)));
  while (RoundNumber(index) < value) ++index;
  return index;
}

bool HasPoint(const StepResult& step, const Curve& curve) {
  return !(step.total.*curve.times).empty();
}

double LatencyMs(const StepResult& step, const Curve& curve) {
  return std::max((step.total.*curve.times).Quantile(curve.quantile).count() * 1e3, 1e-3);
}

class Plot {
 public:
  explicit Plot(const Results& results) : subject_(results.generates ? kTokens : kCalls) {
    for (const StepResult& step : results.steps) {
      if (LowestCurve(step) != nullptr) steps_.push_back(&step);
    }
    std::ranges::stable_sort(steps_, {},
                             [](const StepResult* step) { return step->rate + step->concurrency; });
    absl::StrAppendFormat(&svg_,
                          "<svg xmlns='http://www.w3.org/2000/svg' width='%1$g' height='%2$g' "
                          "viewBox='0 0 %1$g %2$g' font-family='sans-serif'>\n"
                          "<rect width='%1$g' height='%2$g' fill='white'/>\n",
                          kWidth, kHeight);
    Text(kLeft, 30, results.title, "start", kInk, 17);
    Text(kLeft, 50, SetupOf(results), "start", kFaintInk);
    if (steps_.empty()) {
      Text(kWidth / 2, kHeight / 2, "No call succeeded", "middle", kInk);
    } else {
      ChooseScales();
      DrawAxes();
      for (const Curve& curve : subject_.curves) DrawCurve(curve);
      DrawLegend();
      LabelSteps();
    }
    svg_ += "</svg>\n";
  }

  std::string svg() && { return std::move(svg_); }

 private:
  double Throughput(const StepResult& step) const {
    return step.PerSecond(step.total.*subject_.count);
  }

  // Of those that have a point for the step. Outputs of one token have no time between tokens.
  const Curve* LowestCurve(const StepResult& step) const {
    for (const Curve& curve : subject_.curves) {
      if (HasPoint(step, curve)) return &curve;
    }
    return nullptr;
  }

  void ChooseScales() {
    double most = 1, quickest = std::numeric_limits<double>::max(), slowest = 0;
    for (const StepResult* step : steps_) {
      most = std::max(most, Throughput(*step));
      for (const Curve& curve : subject_.curves) {
        if (!HasPoint(*step, curve)) continue;
        quickest = std::min(quickest, LatencyMs(*step, curve));
        slowest = std::max(slowest, LatencyMs(*step, curve));
      }
    }
    x_tick_ = RoundNumber(IndexAbove(most / 7));
    x_ticks_ = static_cast<int>(std::ceil(most * 1.03 / x_tick_));
    lowest_ = IndexAbove(quickest) - 1;
    highest_ = IndexAbove(slowest * 1.1);
  }

  double X(double throughput) const {
    return std::lerp(kLeft, kRight, throughput / (x_tick_ * x_ticks_));
  }
  double Y(double ms) const {
    const double floor = RoundNumber(lowest_);
    return std::lerp(kBottom, kTop, std::log(ms / floor) / std::log(RoundNumber(highest_) / floor));
  }

  void DrawAxes() {
    for (int tick = 0; tick <= x_ticks_; ++tick) {
      const double x = X(tick * x_tick_);
      Line(x, kTop, x, kBottom, kGrid);
      Text(x, kBottom + 19, absl::StrFormat("%.9g", tick * x_tick_), "middle", kFaintInk);
    }
    for (int index = lowest_; index <= highest_; ++index) {
      if (highest_ - lowest_ > 12 && index % 3 != 0) continue;
      const double y = Y(RoundNumber(index));
      Line(kLeft, y, kRight, y, kGrid);
      Text(kLeft - 8, y + 4, absl::StrFormat("%.9g", RoundNumber(index)), "end", kFaintInk);
    }
    Line(kLeft, kBottom, kRight, kBottom, kFaintInk);
    Text((kLeft + kRight) / 2, kBottom + 44, subject_.throughput_name, "middle", kInk);
    absl::StrAppendFormat(&svg_, "<g transform='translate(22 %g) rotate(-90)'>\n",
                          (kTop + kBottom) / 2);
    Text(0, 0, "Latency (ms)", "middle", kInk);
    svg_ += "</g>\n";
  }

  void DrawCurve(const Curve& curve) {
    std::string points;
    for (const StepResult* step : steps_) {
      if (!HasPoint(*step, curve)) continue;
      const double x = X(Throughput(*step)), y = Y(LatencyMs(*step, curve));
      absl::StrAppendFormat(&points, "%.1f,%.1f ", x, y);
      absl::StrAppendFormat(&svg_, "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'/>\n", x, y,
                            curve.color);
    }
    absl::StrAppendFormat(&svg_,
                          "<polyline points='%s' fill='none' stroke='%s' stroke-width='2'/>\n",
                          points, curve.color);
  }

  void DrawLegend() {
    const auto width = [](const Curve& curve) {
      return 49 + 7 * static_cast<double>(curve.name.size());
    };
    double x = kRight + 16;
    for (const Curve& curve : subject_.curves) x -= width(curve);
    for (const Curve& curve : subject_.curves) {
      Line(x, kTop - 16, x + 22, kTop - 16, curve.color, 2);
      Text(x + 28, kTop - 12, curve.name, "start", kInk);
      x += width(curve);
    }
  }

  // Beside the lower curve, which bends up and leaves room on its right. A label that would cover
  // another is left out.
  void LabelSteps() {
    std::vector<std::pair<double, double>> taken;
    for (const StepResult* step : steps_) {
      const double x = std::min(X(Throughput(*step)) + 7, kWidth - 68);
      const double y = std::min(Y(LatencyMs(*step, *LowestCurve(*step))) + 13, kBottom - 3);
      const auto is_near = [&](const auto& other) {
        return std::abs(other.first - x) < 64 && std::abs(other.second - y) < 13;
      };
      if (std::ranges::any_of(taken, is_near)) continue;
      taken.emplace_back(x, y);
      Text(x, y, LevelOf(*step), "start", kFaintInk, 11);
    }
  }

  void Line(double x1, double y1, double x2, double y2, std::string_view color, int width = 1) {
    absl::StrAppendFormat(
        &svg_, "<line x1='%.1f' y1='%.1f' x2='%.1f' y2='%.1f' stroke='%s' stroke-width='%d'/>\n",
        x1, y1, x2, y2, color, width);
  }

  void Text(double x, double y, std::string_view text, std::string_view anchor,
            std::string_view color, int size = 13) {
    absl::StrAppendFormat(
        &svg_, "<text x='%.1f' y='%.1f' text-anchor='%s' fill='%s' font-size='%d'>%s</text>\n", x,
        y, anchor, color, size,
        absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}}));
  }

  const Subject subject_;
  std::vector<const StepResult*> steps_;  // Those with a latency, by rising load.
  double x_tick_ = 0;
  int x_ticks_ = 0;
  int lowest_ = 0;  // The ends of the latency axis, as indices of round numbers.
  int highest_ = 0;
  std::string svg_;
};

}  // namespace

std::string ToSvg(const Results& results) { return Plot(results).svg(); }

}  // namespace kernelwire::cli::load
