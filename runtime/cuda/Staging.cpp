// The host fills one buffer of a ring while the GPU works through the earlier ones.
#include "runtime/cuda/Staging.h"

#include <algorithm>
#include <cstring>

#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {
namespace {

using abi::cuda::Copy;

constexpr int64_t vectorBytes = 16;
constexpr int64_t maxBlocksPerArray = 512;  // Enough to saturate a large GPU's memory.

int64_t alignToVector(int64_t bytes) {
  return (bytes + vectorBytes - 1) / vectorBytes * vectorBytes;
}

Copy makeCopy(uint64_t to, uint64_t from, uint64_t rowIndices, int64_t rows, int64_t rowBytes) {
  uint64_t addressBits = to | from | rowBytes;
  int64_t unitBytes = addressBits % vectorBytes == 0 ? vectorBytes : addressBits % 4 == 0 ? 4 : 1;
  return {to, from, rowIndices, rows, rowBytes / unitBytes, unitBytes};
}

}  // namespace

bool changesEachRun(const abi::Tensor& tensor) {
  return tensor.role == Role::Input || tensor.role == Role::Target ||
         (tensor.role == Role::Runtime && tensor.shape.count == 0) ||
         tensor.role == Role::Hyperparameter;
}

Staging::Staging(const abi::Model& model, bool poison)
    : model(model), poison(poison), entryCount(poison) {
  int64_t indexBytes = getBatchRowCount(model) * int64_t{sizeof(int64_t)};
  for (bool isArray : {true, false}) {
    for (const abi::Tensor& tensor : model.tensors) {
      if (!changesEachRun(tensor) || isArray != (tensor.shape.count > 0)) continue;
      entryIndices[&tensor] = entryCount++;
      maxRunBytes += alignToVector(std::max(getExtentBytes(tensor), indexBytes));
      int64_t blockCount = 1 + getExtentBytes(tensor) / (vectorBytes * abi::cuda::blockThreads);
      blocksPerArray = std::clamp(blockCount, blocksPerArray, maxBlocksPerArray);
    }
    if (isArray) arrayCount = entryCount;
  }
  poisonOffset = alignToVector((maxRuns + 1) * entryCount * int64_t{sizeof(Copy)});
  contentsEnd = contentsOffset = poisonOffset + vectorBytes;
}

void Staging::attachBuffers(const CudaContext& context, CUdeviceptr arena,
                            CUdeviceptr deviceBuffer) {
  this->arena = arena;
  this->deviceBuffer = deviceBuffer;
  for (HostBuffer& buffer : ring) {
    buffer = {context.allocatePinned(getBufferBytes()), context.createEvent()};
    std::memset(buffer.memory.get() + poisonOffset, 0xFF, vectorBytes);
  }
  clearTable();
}

Copy* Staging::getTable() const {
  return reinterpret_cast<Copy*>(ring[ringIndex].memory.get()) + runCount * entryCount;
}

Copy& Staging::getEntry(const abi::Tensor& tensor) const {
  return getTable()[entryIndices.at(&tensor)];
}

void Staging::clearTable() { std::fill_n(getTable(), entryCount, Copy{}); }

int64_t Staging::reserveBytes(int64_t bytes) {
  return std::exchange(contentsEnd, contentsEnd + alignToVector(bytes));
}

uint8_t* Staging::stageValue(const abi::Tensor& tensor) {
  int64_t offset = reserveBytes(getExtentBytes(tensor));
  getEntry(tensor) =
      makeCopy(arena + tensor.offset, deviceBuffer + offset, 0, 1, getExtentBytes(tensor));
  return ring[ringIndex].memory.get() + offset;
}

void Staging::stageRows(const abi::Tensor& tensor, DeviceRows deviceRows,
                        std::span<const int64_t> rows) {
  int64_t batch = getBatchRowCount(model);
  int64_t offset = reserveBytes(batch * int64_t{sizeof(int64_t)});
  getEntry(tensor) = makeCopy(arena + tensor.offset, deviceRows.address, deviceBuffer + offset,
                              batch, deviceRows.rowBytes);
  auto* rowIndices = reinterpret_cast<int64_t*>(ring[ringIndex].memory.get() + offset);
  std::fill(std::ranges::copy(rows, rowIndices).out, rowIndices + batch, rows.front());
}

bool Staging::finishRun() {
  if (poison)
    getTable()[0] = makeCopy(arena + model.scratchOffset, deviceBuffer + poisonOffset, 0,
                             (model.arenaBytes - model.scratchOffset) / vectorBytes, vectorBytes);
  ++runCount;
  clearTable();
  return runCount < maxRuns && contentsEnd - contentsOffset <= batchingBytes;
}

void Staging::uploadBuffer(CUstream stream) {
  ONNXC_CUDA(cuMemcpyHtoDAsync, deviceBuffer, ring[ringIndex].memory.get(), contentsEnd, stream);
  ONNXC_CUDA(cuEventRecord, ring[ringIndex].uploaded.get(), stream);
  ringIndex = (ringIndex + 1) % ring.size();
  // This waits only when the host is a whole ring ahead, and so never leaves the GPU idle.
  ONNXC_CUDA(cuEventSynchronize, ring[ringIndex].uploaded.get());
  runCount = 0;
  contentsEnd = contentsOffset;
  clearTable();
}

abi::cuda::ServiceParameters Staging::getServiceParameters(int64_t runIndex) const {
  return {.arena = arena,
          .copies = deviceBuffer + runIndex * entryCount * sizeof(Copy),
          .arrayCount = arrayCount,
          .blocksPerArray = blocksPerArray,
          .scalarCount = entryCount - arrayCount};
}

}  // namespace onnxc::runtime
