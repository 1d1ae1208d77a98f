// Protects a run's progress with signal handlers, file locks and recovery files.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace onnxc::runtime {

/// From now on, a signal that would terminate the process only sets `isStopRequested`.
void catchStopSignals();
bool isStopRequested();

/// An advisory lock on PATH.onnxc-lock, since each write replaces PATH itself.
class FileLock {
 public:
  explicit FileLock(const std::string& path);
  FileLock(const FileLock&) = delete;
  ~FileLock();

  /// Whether another process holds the lock. On a file system without locks it is false.
  bool isContended = false;

 private:
  std::string lockPath;
  int descriptor = -1;
};

/// Calls `write` with an unused path such as OUTPUT.stopped-1.EXTENSION: beside `output`, else in
/// the working directory, else in the temporary one. Returns the path that succeeded, if any.
std::optional<std::string> writeRecoveryFile(const std::string& output, const char* extension,
                                             const std::function<void(const std::string&)>& write);

}  // namespace onnxc::runtime
