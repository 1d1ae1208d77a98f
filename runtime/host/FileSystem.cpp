// Reads whole files, and replaces them atomically.
#include "runtime/host/FileSystem.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <optional>

namespace onnxc::runtime {
namespace {

/// A file descriptor whose errors have the location `name`.
class OpenFile {
 public:
  OpenFile(const std::string& path, int flags, std::string name)
      : descriptor(open(path.c_str(), flags | O_CLOEXEC, 0666)),
        name(std::move(name)),
        verb(flags & O_WRONLY ? "write" : "read") {
    requireSuccess(descriptor >= 0);
  }
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor); }

  void requireSuccess(bool succeeded) const {
    if (!succeeded) failAt(name, "cannot {}: {}", verb, std::strerror(errno));
  }

  void writeAll(std::string_view contents) const {
    while (!contents.empty()) {
      ssize_t written = write(descriptor, contents.data(), contents.size());
      requireSuccess(written >= 0 || errno == EINTR);
      if (written > 0) contents.remove_prefix(written);
    }
  }

  /// Batches the small pieces that `produce` writes into large system calls.
  void writeBuffered(FunctionRef<void(Writer)> produce) const {
    constexpr size_t bufferBytes = 1 << 18;
    std::string buffer;
    produce([&](const void* data, int64_t byteCount) {
      std::string_view piece(static_cast<const char*>(data), byteCount);
      if (buffer.size() + piece.size() > bufferBytes) writeAll(buffer), buffer.clear();
      piece.size() > bufferBytes ? writeAll(piece) : static_cast<void>(buffer += piece);
    });
    writeAll(buffer);
  }

  const int descriptor;

 private:
  std::string name;
  const char* verb;
};

/// A file that is renamed over the target on commit. Its name is fixed, so that one left by a
/// killed process is reused, and a lock serializes concurrent writers.
class TemporaryFile {
 public:
  explicit TemporaryFile(const std::string& path)
      : targetPath(resolveSymlinks(path)), temporaryPath(targetPath + ".onnxc-draft") {
    do {
      file.emplace(temporaryPath, O_WRONLY | O_CREAT | O_NOFOLLOW, path);
      flock(file->descriptor,
            LOCK_EX);  // Some file systems have no locks, and one writer needs none.
    } while (!isStillLinked());
    struct stat status;
    file->requireSuccess(fstat(file->descriptor, &status) == 0);
    if (status.st_nlink > 1)
      failAt(temporaryPath,
             "cannot write: the path is a hard link to another file; remove the link");
    file->requireSuccess(ftruncate(file->descriptor, 0) == 0);
  }
  ~TemporaryFile() {
    if (isStillLinked()) unlink(temporaryPath.c_str());
  }

  void reserveSpace(int64_t bytes) const {
    file->requireSuccess((errno = posix_fallocate(file->descriptor, 0, bytes)) == 0);
  }

  void commitContents(FunctionRef<void(Writer)> produce) {
    if (struct stat old; stat(targetPath.c_str(), &old) == 0) fchmod(file->descriptor, old.st_mode);
    file->writeBuffered(produce);
    file->requireSuccess(fsync(file->descriptor) == 0);
    file->requireSuccess(rename(temporaryPath.c_str(), targetPath.c_str()) == 0);
    OpenFile directory(targetPath.substr(0, targetPath.rfind('/') + 1) + ".", O_RDONLY, targetPath);
    fsync(directory.descriptor);  // Some file systems cannot sync a directory, which is harmless.
  }

 private:
  /// The previous lock holder may have renamed or removed the file that this process opened.
  bool isStillLinked() const {
    struct stat opened, named;
    return fstat(file->descriptor, &opened) == 0 && lstat(temporaryPath.c_str(), &named) == 0 &&
           opened.st_ino == named.st_ino;
  }

  std::string targetPath, temporaryPath;
  std::optional<OpenFile> file;
};

}  // namespace

std::string resolveSymlinks(const std::string& path) {
  char resolved[PATH_MAX];
  return realpath(path.c_str(), resolved) ? resolved : path;
}

bool isStream(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return false;
  if (S_ISDIR(status.st_mode)) failAt(path, "cannot write: the path is a directory");
  return !S_ISREG(status.st_mode);
}

Bytes readFile(const std::string& path) {
  OpenFile file(path, O_RDONLY, path);
  struct stat status;
  file.requireSuccess(fstat(file.descriptor, &status) == 0);
  if (size_t size = status.st_size; S_ISREG(status.st_mode) && size > 0) {
    void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
    file.requireSuccess(start != MAP_FAILED);
    return Bytes({static_cast<const char*>(start), size},
                 std::shared_ptr<void>(start, [size](void* address) { munmap(address, size); }));
  }
  std::string contents;
  char block[1 << 14];
  while (ssize_t byteCount = read(file.descriptor, block, sizeof block)) {
    file.requireSuccess(byteCount > 0 || errno == EINTR);
    if (byteCount > 0) contents.append(block, byteCount);
  }
  return Bytes(std::move(contents));
}

void writeBytesToFile(const std::string& path, std::string_view contents) {
  writeFile(path, [&](Writer out) { print(out, contents); });
}

void writeFile(const std::string& path, FunctionRef<void(Writer)> produce) {
  if (!isStream(path)) return TemporaryFile(path).commitContents(produce);
  OpenFile(path, O_WRONLY, path).writeBuffered(produce);
}

void requireWritable(const std::string& path, int64_t bytes) {
  if (!isStream(path)) TemporaryFile(path).reserveSpace(bytes);
}

}  // namespace onnxc::runtime
