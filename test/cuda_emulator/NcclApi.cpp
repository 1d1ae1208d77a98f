// A libnccl for the CUDA emulator. It checks each call against NCCL's documentation, and sums the
// "device" memory, which is the host's, through the MPI that the trainer has loaded.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <list>
#include <vector>

namespace {

enum Result { Success = 0, UnhandledCudaError = 1, InvalidArgument = 4, InvalidUsage = 5 };

struct UniqueId {
  char internal[128];
};
constexpr UniqueId expectedId{"made by rank 0"};

struct Reduction {
  const float* input;
  float* result;
  size_t count;
};

struct Communicator {
  std::list<Reduction> reductions;  ///< A graph replays them.
};

void runReduction(void* data) {
  constexpr int floats = 0x4c00040a, add = 0x58000003, world = 0x44000000;  // MPICH's.
  auto* allReduce = reinterpret_cast<int (*)(const void*, void*, int, int, int, int)>(
      dlsym(RTLD_DEFAULT, "MPI_Allreduce"));
  auto [input, result, count] = *static_cast<Reduction*>(data);
  std::vector<float> copy(input, input + count);
  allReduce(copy.data(), result, static_cast<int>(count), floats, add, world);
}

bool isOnDevice(const void* data, size_t bytes) {
  auto address = reinterpret_cast<CUdeviceptr>(data);
  CUdeviceptr start = 0;
  size_t size = 0;
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                      CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* values[] = {&start, &size};
  return !cuPointerGetAttributes(2, attributes, values, address) && address + bytes <= start + size;
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(Result) { return "the emulator refused the call"; }

Result ncclGetUniqueId(UniqueId* id) {
  *id = expectedId;
  return Success;
}

/// It needs the one id on every rank, and the rank's GPU to be current.
Result ncclCommInitRank(Communicator** communicator, int ranks, UniqueId id, int rank) {
  if (rank < 0 || rank >= ranks || std::memcmp(&id, &expectedId, sizeof id) != 0)
    return InvalidArgument;
  if (size_t free = 0, total = 0; cuMemGetInfo(&free, &total)) return InvalidUsage;
  *communicator = new Communicator;
  return Success;
}

Result ncclCommDestroy(Communicator* communicator) {
  delete communicator;
  return Success;
}

Result ncclAllReduce(const float* input, float* result, size_t count, int type, int operation,
                     Communicator* communicator, CUstream stream) {
  constexpr int ncclFloat32 = 7, ncclSum = 0;
  size_t bytes = count * sizeof(float);
  bool overlaps = input != result && input < result + count && result < input + count;
  if (type != ncclFloat32 || operation != ncclSum || overlaps || !isOnDevice(input, bytes) ||
      !isOnDevice(result, bytes))
    return InvalidArgument;
  Reduction& reduction = communicator->reductions.emplace_back(Reduction{input, result, count});
  return cuLaunchHostFunc(stream, runReduction, &reduction) ? UnhandledCudaError : Success;
}

}  // extern "C"
