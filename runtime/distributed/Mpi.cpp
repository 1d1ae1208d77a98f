// Loads an MPI library, and wraps the calls that training needs.
#include "runtime/distributed/Mpi.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <thread>

#include "runtime/host/Error.h"

namespace onnxc::runtime {
namespace {

bool isVariableSet(const char* variable) { return std::getenv(variable) != nullptr; }

/// The library directory of the `mpiexec` on PATH, which the dynamic loader may not search.
std::string findLauncherLibraryDirectory() {
  std::istringstream path(isVariableSet("PATH") ? std::getenv("PATH") : "");
  std::error_code absent;
  for (std::string directory; std::getline(path, directory, ':');)
    if (directory.starts_with('/') && std::filesystem::exists(directory + "/mpiexec", absent))
      return directory + "/../lib/";
  return {};
}

void* loadMpi() {
  std::vector<std::string> names{"libmpi.so.12", "libmpich.so.12", "libmpi.so.40"};
  if (isVariableSet("OMPI_COMM_WORLD_SIZE")) names = {"libmpi.so.40"};
  if (std::string directory = findLauncherLibraryDirectory(); !directory.empty())
    for (const std::string& name : std::vector(names)) names.push_back(directory + name);
  for (const std::string& name : names)
    if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_GLOBAL)) return library;
  fail("cannot load MPI as any of {}; add its directory to LD_LIBRARY_PATH",
       fmt::join(names, ", "));
}

/// MPI's element counts are 32-bit.
void forEachChunk(size_t size, auto visit) {
  constexpr size_t maxCount = 1 << 30;
  for (size_t offset = 0; offset < size; offset += maxCount)
    visit(offset, static_cast<int>(std::min(maxCount, size - offset)));
}

/// On abort, a launcher discards the output that it has not yet read from a rank's pipes.
void waitUntilRead(std::FILE* stream) {
  using namespace std::chrono_literals;
  std::fflush(stream);
  auto deadline = std::chrono::steady_clock::now() + 5s;
  for (int unread = 0; !isatty(fileno(stream)) && ioctl(fileno(stream), FIONREAD, &unread) == 0 &&
                       unread > 0 && std::chrono::steady_clock::now() < deadline;)
    std::this_thread::sleep_for(1ms);
}

}  // namespace

bool Mpi::wasLaunched() {
  return std::ranges::any_of(std::array{"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"},
                             isVariableSet);
}

void* Mpi::findSymbol(const char* name) const {
  void* symbol = dlsym(library, name);
  if (!symbol) fail("the MPI library lacks {}; install MPICH or Open MPI", name);
  return symbol;
}

Mpi::Constants Mpi::findConstants() const {
  if (!dlsym(library, "ompi_mpi_comm_world"))
    return {.world = 0x44000000,
            .floats = 0x4c00040a,
            .int64s = 0x4c00083a,
            .bytes = 0x4c00010d,
            .add = 0x58000003,
            .min = 0x58000002,
            .noInfo = 0x1c000000,
            .inPlace = -1,
            .noStatus = 1,
            .sharedMemory = 1};
  auto findHandle = [&](const char* name) {
    return reinterpret_cast<Handle>(findSymbol(fmt::format("ompi_mpi_{}", name).c_str()));
  };
  return {.world = findHandle("comm_world"),
          .floats = findHandle("float"),
          .int64s = findHandle("int64_t"),
          .bytes = findHandle("byte"),
          .add = findHandle("op_sum"),
          .min = findHandle("op_min"),
          .noInfo = findHandle("info_null"),
          .inPlace = 1,
          .noStatus = 0,
          .sharedMemory = 0};
}

Mpi::Mpi() : library(loadMpi()) {
  constexpr int funneled = 1;  // There are other threads, but they never call MPI.
  int provided = 0;
  callFunction(findSymbol("MPI_Init_thread"), nullptr, nullptr, funneled, &provided);
  callFunction(findSymbol("MPI_Comm_rank"), constants.world, &rank);
  callFunction(findSymbol("MPI_Comm_size"), constants.world, &rankCount);
  callFunction(findSymbol("MPI_Comm_split_type"), constants.world, constants.sharedMemory, rank,
               constants.noInfo, &host);
  callFunction(findSymbol("MPI_Comm_rank"), host, &localRank);
  callFunction(findSymbol("MPI_Comm_size"), host, &localRankCount);
}

void Mpi::finalize() {
  callFunction(findSymbol("MPI_Comm_free"), &host);
  callFunction(findSymbol("MPI_Finalize"));
}

void Mpi::abort(int status) {
  waitUntilRead(stdout);
  waitUntilRead(stderr);
  callFunction(findSymbol("MPI_Abort"), constants.world, status);
}

int64_t Mpi::allReduceMin(int64_t value) {
  callFunction(allReduceFunction, constants.inPlace, &value, 1, constants.int64s, constants.min,
               constants.world);
  return value;
}

void Mpi::allReduceOverHost(std::span<float> values) {
  callFunction(allReduceFunction, constants.inPlace, values.data(), static_cast<int>(values.size()),
               constants.floats, constants.add, host);
}

void Mpi::broadcast(std::span<uint8_t> bytes) {
  callFunction(findSymbol("MPI_Bcast"), bytes.data(), static_cast<int>(bytes.size()),
               constants.bytes, 0, constants.world);
}

void Mpi::allReduce(std::span<const float> values, float* result, void*) {
  forEachChunk(values.size(), [&](size_t offset, int count) {
    callFunction(allReduceFunction, &values[offset], result + offset, count, constants.floats,
                 constants.add, constants.world);
  });
}

void Mpi::startAllReduce(std::span<float> values, void*) {
  forEachChunk(values.size(), [&](size_t offset, int count) {
    callFunction(asyncAllReduceFunction, constants.inPlace, &values[offset], count,
                 constants.floats, constants.add, constants.world, &requests.emplace_back());
  });
}

void Mpi::pollRequests() {
  for (int isDone = 1; isDone && finishedCount < requests.size(); finishedCount += isDone)
    callFunction(testFunction, &requests[finishedCount], &isDone, constants.noStatus);
}

void Mpi::waitForRequests(void*) {
  for (; finishedCount < requests.size(); ++finishedCount)
    callFunction(waitFunction, &requests[finishedCount], constants.noStatus);
  requests.clear();
  finishedCount = 0;
}

}  // namespace onnxc::runtime
