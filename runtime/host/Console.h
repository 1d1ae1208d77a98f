// Messages and progress, on standard error.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <span>
#include <string>

namespace onnxc::runtime {

/// Escapes control characters, since a name from a file could contain terminal commands.
std::string escapeControlCharacters(std::string_view text);

/// While muted, `logMessage` and progress write nothing.
void setMuted(bool isMuted);

/// Writes a line, replacing the progress bar if one is visible.
void logLine(std::string_view line);

template <typename... Args>
void logMessage(fmt::format_string<Args...> format, Args&&... arguments) {
  logLine(fmt::format(format, std::forward<Args>(arguments)...));
}

/// Such as `"a", "b", "c" ... "y", "z"`.
std::string quoteNames(std::span<const std::string> names);

/// Such as `1.5 ms` or `2 min 05 s`.
std::string formatSeconds(double seconds);

class Stopwatch {
 public:
  double getSeconds() const { return std::chrono::duration<double>(Clock::now() - start).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
};

/// A bar that is redrawn ten times a second on a terminal; elsewhere, a line every five seconds.
class ProgressBar {
 public:
  ProgressBar();
  bool isDue(double seconds) const { return seconds >= nextDrawTime; }
  /// `details` come in order of importance, since a narrow terminal drops the last ones.
  void draw(double seconds, double fraction, std::span<const std::string> details);

 private:
  bool isTerminal;
  double interval, nextDrawTime;
};

}  // namespace onnxc::runtime
