// Protects a run's progress with signal handlers, file locks and recovery files.
#include "runtime/trainer/Recovery.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "runtime/host/FileSystem.h"

namespace onnxc::runtime {

namespace fs = std::filesystem;

static volatile std::sig_atomic_t hasStopSignal = 0;

void catchStopSignals() {
  for (int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM,
                     SIGVTALRM, SIGPROF, SIGIO, SIGPWR}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    // nohup ignores SIGHUP, and MPI or a profiler may own a signal.
    if (action.sa_handler != SIG_DFL && number != SIGINT && number != SIGTERM) continue;
    action.sa_handler = [](int) { hasStopSignal = 1; };
    // A second Ctrl-C or Ctrl-\ ends the process at once.
    action.sa_flags = SA_RESTART | (number == SIGINT || number == SIGQUIT ? SA_RESETHAND : 0);
    sigaction(number, &action, nullptr);
  }
  std::signal(SIGPIPE, SIG_IGN);  // Training continues if the reader of its output exits.
}

bool isStopRequested() { return hasStopSignal; }

FileLock::FileLock(const std::string& path) {
  std::error_code ignored;
  lockPath = fs::weakly_canonical(fs::absolute(path, ignored), ignored).string() + ".onnxc-lock";
  // The previous holder may unlink the file between this process's open and flock.
  for (struct stat status{}; status.st_nlink == 0;) {
    if (descriptor >= 0) close(descriptor);
    descriptor = open(lockPath.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0) return;  // Writing the file itself reports the cause.
    isContended = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (isContended || fstat(descriptor, &status) != 0) return;
  }
}

FileLock::~FileLock() {
  if (descriptor < 0) return;
  if (!isContended) unlink(lockPath.c_str());
  close(descriptor);
}

std::optional<std::string> writeRecoveryFile(const std::string& output, const char* extension,
                                             const std::function<void(const std::string&)>& write) {
  std::error_code ignored;
  fs::path stem = fs::is_other(output, ignored) ? "training" : output;
  for (const fs::path& base :
       {stem, stem.filename(), fs::temp_directory_path(ignored) / stem.filename()}) {
    for (int number = 1;; ++number) {
      std::string path = fmt::format("{}.stopped-{}{}", base.string(), number, extension);
      FileLock lock(path);
      if (lock.isContended || fs::exists(path, ignored)) continue;
      try {
        write(path);
        return path;
      } catch (const std::exception&) {
        break;
      }
    }
  }
  return {};
}

}  // namespace onnxc::runtime
