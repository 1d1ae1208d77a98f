// A training run as one self-contained HTML page, with no script.
#include "runtime/trainer/Report.h"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "runtime/data/Validation.h"
#include "runtime/host/Console.h"

namespace onnxc::runtime {
namespace {

constexpr const char* style = R"(
:root { color-scheme: light dark; --first: #2f6fde; --second: #e0701c; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1, td:last-child { overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 0 1rem }
svg { width: 100%; font-size: 11px; fill: currentColor }
svg line { stroke: var(--faint) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round }
.first { color: var(--first) } .second { color: var(--second) }
h2 span { font-size: .85rem; font-weight: normal; margin-left: .6rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right }
.matrix td { min-width: 1.6rem; border: 1px solid var(--faint); text-align: center }
.kernels td { white-space: nowrap } .kernels :last-child { text-align: left; white-space: normal }
.bar { height: .7rem; background: var(--first) }
)";

std::string escapeHtml(std::string_view text) {
  std::string html;
  for (char c : text)
    html += std::string_view("<>&\"'").find(c) == std::string_view::npos
                ? std::string(1, c)
                : fmt::format("&#{};", int{c});
  return html;
}

struct Point {
  double x, y;
};
struct Curve {
  const char* name;
  std::vector<Point> points;
};

/// Averages adjacent points, since a chart has a limited resolution.
std::vector<Point> downsamplePoints(std::span<const Point> points) {
  constexpr size_t maxPointCount = 300;
  std::vector<Point> means;
  for (auto window :
       std::views::chunk(points, (points.size() + maxPointCount - 1) / maxPointCount)) {
    Point& mean = means.emplace_back();
    auto count = static_cast<double>(window.size());
    for (Point point : window) mean = {mean.x + point.x / count, mean.y + point.y / count};
  }
  return means;
}

/// A range of values, extended to round tick values.
struct Axis {
  Axis(double minValue, double maxValue) {
    double span = maxValue > minValue ? maxValue - minValue : std::max(std::abs(maxValue), 1e-9);
    double unit = std::pow(10, std::floor(std::log10(span / 2)));
    tickSpacing = unit * (span / unit > 10 ? 5 : span / unit > 5 ? 2 : 1);
    low = std::floor(minValue / tickSpacing) * tickSpacing;
    tickCount = std::max(1, static_cast<int>(std::ceil((maxValue - low) / tickSpacing - 1e-6)));
  }
  double normalize(double value) const { return (value - low) / (tickCount * tickSpacing); }

  double low, tickSpacing;
  int tickCount;
};

std::string renderChart(const char* title, std::vector<Curve> curves) {
  std::erase_if(curves, [](const Curve& curve) { return curve.points.empty(); });
  if (curves.empty()) return {};
  std::vector<Point> allPoints;
  for (Curve& curve : curves) {
    curve.points = downsamplePoints(curve.points);
    allPoints.append_range(curve.points);
  }
  auto [bottom, top] = std::ranges::minmax(allPoints, {}, &Point::y);
  auto [first, last] = std::ranges::minmax(allPoints, {}, &Point::x);
  Axis xAxis(first.x, last.x), yAxis(bottom.y, top.y);
  auto toPixelX = [&](double value) { return 50 + 275 * xAxis.normalize(value); };
  auto toPixelY = [&](double value) { return 190 - 180 * yAxis.normalize(value); };

  std::string legend, svg = R"(<text x="188" y="222" text-anchor="middle">epoch</text>)";
  for (int i = 0; i <= yAxis.tickCount; ++i)
    svg +=
        fmt::format(R"(<line x1="50" x2="325" y1="{0:.1f}" y2="{0:.1f}"/>)"
                    R"(<text x="45" y="{0:.1f}" dy="4" text-anchor="end">{1:.4g}</text>)",
                    toPixelY(yAxis.low + i * yAxis.tickSpacing), yAxis.low + i * yAxis.tickSpacing);
  for (int i = 0; i <= xAxis.tickCount; ++i)
    svg +=
        fmt::format(R"(<text x="{:.1f}" y="206" text-anchor="middle">{:.6g}</text>)",
                    toPixelX(xAxis.low + i * xAxis.tickSpacing), xAxis.low + i * xAxis.tickSpacing);
  for (const Curve& curve : curves) {
    const char* color = curve.name == std::string_view("validation") ? "second" : "first";
    legend += fmt::format(R"(<span class="{}">{}</span>)", color, curve.name);
    svg += fmt::format(R"(<g class="{}"><polyline points=")", color);
    for (Point point : curve.points)
      svg += fmt::format("{:.1f},{:.1f} ", toPixelX(point.x), toPixelY(point.y));
    svg += fmt::format(R"("/><circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="currentColor"/></g>)",
                       toPixelX(curve.points.back().x), toPixelY(curve.points.back().y));
  }
  return fmt::format(
      R"(<div><h2>{0}{1}</h2><svg viewBox="0 0 340 228" role="img" aria-label="{0}">{2}</svg></div>)",
      title, legend, svg);
}

std::string renderCharts(const std::vector<LogRecord>& history) {
  Curve loss{"training"}, learningRate{"training"}, validLoss{"validation"}, accuracy{"validation"};
  for (const LogRecord& record : history) {
    if (std::isfinite(record.loss)) loss.points.push_back({record.epoch, record.loss});
    learningRate.points.push_back({record.epoch, record.learningRate});
    if (!record.validation) continue;
    validLoss.points.push_back({record.epoch, record.validation->loss});
    if (auto fraction = record.validation->accuracy)
      accuracy.points.push_back({record.epoch, 100 * *fraction});
  }
  return fmt::format("<div class=\"charts\">{}{}{}</div>\n", renderChart("Loss", {loss, validLoss}),
                     renderChart("Accuracy, %", {accuracy}),
                     renderChart("Learning rate", {learningRate}));
}

std::string renderConfusionMatrix(const Report& report) {
  size_t size = report.classes.size();
  if (size == 0) return {};
  std::string html = fmt::format(
      "<h2>{}</h2><p>Each row is a true class, and each column a predicted one.</p>"
      "<div class=\"scroll\"><table class=\"matrix\"><tr><th>",
      report.confusionTitle);
  for (const std::string& name : report.classes) html += "<th>" + escapeHtml(name);
  for (size_t label = 0; label < size; ++label) {
    std::span row = std::span(report.confusion).subspan(label * size, size);
    double total = std::max(std::reduce(row.begin(), row.end(), 0.0), 1.0);
    html += "\n<tr><th>" + escapeHtml(report.classes[label]);
    for (size_t prediction = 0; prediction < size; ++prediction)
      html += row[prediction] == 0
                  ? "<td>"
                  : fmt::format("<td style=\"background: rgb({} / {:.2f})\">{}",
                                prediction == label ? "47 111 222" : "224 112 28",
                                0.15 + 0.45 * static_cast<double>(row[prediction]) / total,
                                row[prediction]);
  }
  return html + "</table></div>\n";
}

std::string renderKernelTable(const std::vector<KernelTime>& kernels) {
  double total = 0, maxSeconds = 0;
  for (const KernelTime& kernel : kernels)
    total += kernel.seconds, maxSeconds = std::max(maxSeconds, kernel.seconds);
  std::string html = fmt::format(
      "<h2>Time in one step: {}</h2><table "
      "class=\"kernels\"><tr><th>time<th>share<th><th>GFLOP/s<th>layers",
      formatSeconds(total));
  for (auto [launch, seconds] : kernels)
    html += fmt::format(
        "\n<tr><td>{}<td>{:.1f}%<td><div class=\"bar\" style=\"width: "
        "{:.1f}rem\"></div><td>{:.1f}<td>{}",
        formatSeconds(seconds), 100 * seconds / total, 10 * seconds / maxSeconds,
        static_cast<double>(launch->flops) / seconds / 1e9, escapeHtml(launch->name));
  return html + "</table>\n";
}

}  // namespace

void Report::countConfusion(Instance& instance, const Dataset& data, const StringList& classNames) {
  constexpr int64_t maxClassCount = 100;
  int64_t size = data.objective->classCount;
  if (size == 0 || size > maxClassCount || data.feeds.back().rowSize != 1) return;
  std::vector<int64_t> predictions = findPredictedClasses(
      *data.objective, predictDataset(instance, data)[data.objective->outputIndex].array);
  std::vector<int64_t> labels = data.readLabels(data.rows);
  if (predictions.size() != labels.size()) return;
  for (classes = classNames; std::ssize(classes) < size;)
    classes.push_back(std::to_string(classes.size()));
  confusion.resize(size * size);
  for (size_t row = 0; row < labels.size(); ++row)
    if (labels[row] != abi::ignoredLabel && predictions[row] != noClass)
      ++confusion[labels[row] * size + predictions[row]];
}

std::string Report::renderHtml() const {
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">"
      "<meta name=\"viewport\" content=\"width=device-width\">\n"
      "<title>{0}</title><style>{1}</style>\n<h1>{0}</h1><p>{2}</p>\n{3}{4}{5}</html>\n",
      escapeHtml(title), style, escapeHtml(fmt::format("{}", fmt::join(details, " · "))),
      renderCharts(history), renderConfusionMatrix(*this), renderKernelTable(kernels));
}

}  // namespace onnxc::runtime
