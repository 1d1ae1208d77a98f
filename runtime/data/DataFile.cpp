// Reads data files so that another program's writes cannot silently change or crash a run.
#include "runtime/data/DataFile.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <vector>

#include "runtime/host/FileSystem.h"

namespace onnxc::runtime {
namespace {

constexpr size_t maxCopiedBytes = 32 << 20;

struct MappedFile;
std::vector<const MappedFile*> mappedFiles;
volatile std::sig_atomic_t hasTruncation = 0;

struct MappedFile {
  MappedFile(std::string filePath, Bytes contents)
      : path(std::move(filePath)),
        bytes(std::move(contents)),
        descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)),
        initialVersion(getVersion()) {
    mappedFiles.push_back(this);
  }
  MappedFile(const MappedFile&) = delete;
  ~MappedFile() {
    std::erase(mappedFiles, this);
    close(descriptor);
  }

  /// Follows the descriptor, since renaming another file over `path` leaves the mapping intact.
  std::array<int64_t, 3> getVersion() const {
    struct stat status{};
    fstat(descriptor, &status);
    return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  std::string path;
  Bytes bytes;
  int descriptor;
  std::array<int64_t, 3> initialVersion;
  mutable volatile std::sig_atomic_t isTruncated = 0;
};

/// Replaces a truncated mapping with zeros, so that the faulting read completes.
void handleBusError(int, siginfo_t* signalInfo, void*) {
  for (const MappedFile* file : mappedFiles) {
    char* start = const_cast<char*>(file->bytes.data());
    if (signalInfo->si_addr < start || signalInfo->si_addr >= start + file->bytes.size()) continue;
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    file->isTruncated = 1;
    hasTruncation = 1;
    if (mmap(start, file->bytes.size(), PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  }
  std::signal(SIGBUS, SIG_DFL);
  std::raise(SIGBUS);
}

}  // namespace

Bytes readDataFile(const std::string& path) {
  Bytes file = readFile(path);
  if (isStream(path)) return file;
  if (file.size() <= maxCopiedBytes) return Bytes(std::string(file.view()));
  struct sigaction action{};
  action.sa_sigaction = handleBusError;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
  return Bytes(file.view(), std::make_shared<MappedFile>(path, file));
}

void requireDataNotTruncated() {
  if (hasTruncation) requireDataUnchanged();
}

void requireDataUnchanged() {
  for (const MappedFile* file : mappedFiles)
    if (file->isTruncated || file->getVersion() != file->initialVersion)
      failAt(file->path,
             "the file was modified during the run; run the command again on the finished file");
  if (hasTruncation)
    fail("a data file was truncated during the run; run the command again on the finished file");
}

}  // namespace onnxc::runtime
