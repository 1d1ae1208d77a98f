// Messages and progress, on standard error.
#include "runtime/host/Console.h"

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace onnxc::runtime {
namespace {

constexpr const char* eraseLine = "\r\x1B[K";
bool isBarVisible = false, isOutputMuted = false;

/// Unlike `fmt::print`, does not throw if standard error is closed.
void writeToStderr(const std::string& text) {
  if (!isOutputMuted) std::fputs(text.c_str(), stderr);
}

size_t getTerminalWidth() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string escapeControlCharacters(std::string_view text) {
  std::string result;
  for (unsigned char c : text)
    result +=
        c < ' ' || c == 0x7F ? fmt::format("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  return result;
}

void setMuted(bool isMuted) { isOutputMuted = isMuted; }

void logLine(std::string_view line) {
  writeToStderr((std::exchange(isBarVisible, false) ? eraseLine : "") +
                escapeControlCharacters(line) + '\n');
}

std::string quoteNames(std::span<const std::string> names) {
  if (names.size() > 10) return quoteNames(names.first(5)) + " ... " + quoteNames(names.last(3));
  return names.empty() ? "none" : fmt::format("\"{}\"", fmt::join(names, "\", \""));
}

std::string formatSeconds(double seconds) {
  int64_t rounded = std::llround(seconds);
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  if (seconds < 1) return fmt::format("{:.1f} ms", seconds * 1e3);
  if (rounded < 60) return fmt::format("{:.1f} s", seconds);
  if (rounded < 3600) return fmt::format("{} min {:02} s", rounded / 60, rounded % 60);
  return fmt::format("{} h {:02} min", rounded / 3600, rounded / 60 % 60);
}

ProgressBar::ProgressBar()
    : isTerminal(isatty(STDERR_FILENO)), interval(isTerminal ? 0.1 : 5), nextDrawTime(interval) {}

void ProgressBar::draw(double seconds, double fraction, std::span<const std::string> details) {
  nextDrawTime = seconds + interval;
  std::string text = fmt::format("{:3.0f}%", std::floor(100 * fraction));
  if (!isTerminal) return logMessage("{}  {}", text, fmt::join(details, "  "));

  // The bar's width depends on the terminal alone, so that it does not jitter with the numbers.
  size_t columns = getTerminalWidth() - 1, barWidth = std::clamp<size_t>(columns, 82, 115) - 75;
  for (const std::string& detail : details)
    if (barWidth + 1 + text.size() + 2 + detail.size() <= columns) text += "  " + detail;
  auto filled = static_cast<size_t>(fraction * static_cast<double>(barWidth));
  writeToStderr(fmt::format("\r{:█<{}}{:░<{}} {}\x1B[K", "", filled, "", barWidth - filled, text));
  isBarVisible = true;
}

}  // namespace onnxc::runtime
