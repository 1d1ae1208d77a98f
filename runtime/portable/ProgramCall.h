// Moves a batch between the C API caller's buffers and a program's tensors.
#pragma once

#include "runtime/portable/Constraints.h"
#include "runtime/portable/Platform.h"
#include "runtime/portable/Sequences.h"

#define ONNXC_CHECK_NOT_NULL(pointer) \
  if (!(pointer)) return onnxc::runtime::setError(ONNXC_BAD_ARGUMENT, #pointer " is null")

namespace onnxc::runtime {

inline onnxc_status runAndWait(ModelState& state, const abi::Program& program,
                               StepMetrics& metrics) {
  state.runProgram(program);
  metrics = state.collectMetrics();
  return metrics.errorCode ? setError(ONNXC_BAD_VALUE, "{}", state.getErrorMessage(metrics))
                           : ONNXC_OK;
}

/// The caller passes a buffer for each tensor of one role, and then for each of a second role.
/// `Role::Gradient` means the gradients of the inputs.
class ProgramCall {
 public:
  ProgramCall(onnxc_instance& called, abi::List<Role> bufferRoles, const abi::Objective* loss,
              const onnxc_buffer* callerBuffers)
      : instance(called),
        state(*called.state),
        roles(bufferRoles),
        objective(loss),
        buffers(callerBuffers) {}

  /// Checks the buffers' sizes, and sets `rowCount` from the first.
  onnxc_status checkSizes(size_t bufferCount) {
    size_t expectedCount = 0;
    forEachTensor([&](const abi::Tensor&, size_t) { return ++expectedCount, ONNXC_OK; });
    if (bufferCount != expectedCount)
      return setError(ONNXC_BAD_ARGUMENT, "the call takes {} buffers, not {}", expectedCount,
                      bufferCount);
    ONNXC_TRY(forEachTensor([&](const abi::Tensor& tensor, size_t index) {
      ONNXC_CHECK_NOT_NULL(buffers);
      auto [data, byteCount] = buffers[index];
      if (byteCount > 0 && !data)
        return setError(ONNXC_BAD_ARGUMENT, "the buffer for \"{}\" is null", tensor.name);
      auto rowBytes = static_cast<size_t>(getLayout(tensor).getRowBytes());
      if (index == 0 && rowBytes > 0)
        rowCount = static_cast<int64_t>((byteCount + rowBytes - 1) / rowBytes);
      uint64_t expectedBytes = static_cast<uint64_t>(rowCount) * rowBytes;
      if (byteCount == expectedBytes) return ONNXC_OK;
      return setError(ONNXC_BAD_ARGUMENT,
                      "the buffer for \"{}\" has {} bytes, but {} rows take {}{}", tensor.name,
                      byteCount, rowCount, expectedBytes,
                      instance.length > 0 ? "; see onnxc_set_length" : "");
    }));
    return checkRowCount(state.model, objective, rowCount, getBatchRowCount(state.model));
  }

  /// Validates and stages the inputs and targets, runs `program`, and fills the other buffers.
  onnxc_status runProgram(const abi::Program& program) {
    int64_t paddedRowCount = &program == &state.model.predictRow ? 1 : state.model.batch;
    ONNXC_TRY(
        platform::catchErrors(ONNXC_BAD_ARGUMENT, [&] { return stageBuffers(paddedRowCount); }));
    return platform::catchErrors(ONNXC_BAD_VALUE, [&] {
      state.setScalar(state.scalars.rowCount, rowCount);
      state.setScalar(state.scalars.length, instance.length);
      ONNXC_TRY(runAndWait(state, program, metrics));
      return forEachTensor([&](const abi::Tensor& tensor, size_t index) {
        return isFromCaller(tensor) ? ONNXC_OK : fillBuffer(tensor, buffers[index]);
      });
    });
  }

  onnxc_instance& instance;
  ModelState& state;
  int64_t rowCount = getBatchRowCount(state.model);
  StepMetrics metrics;

 private:
  static bool isFromCaller(const abi::Tensor& tensor) {
    return tensor.role == Role::Input || tensor.role == Role::Target;
  }

  SequenceLayout getLayout(const abi::Tensor& tensor) const {
    return {state.model, tensor, instance.length};
  }

  /// Calls `visit(tensor, bufferIndex)` until it fails.
  template <typename Visit>
  onnxc_status forEachTensor(Visit visit) const {
    size_t index = 0;
    for (Role role : roles) {
      Role listedRole = role == Role::Gradient ? Role::Input : role;
      for (const abi::Tensor& listed : instance.tensorRanges[static_cast<int>(listedRole)]) {
        if (listed.role != listedRole) continue;
        const abi::Tensor* tensor =
            role == listedRole ? &listed : findTensor(state.model, role, listed.name);
        if (tensor) ONNXC_TRY(visit(*tensor, index++));
      }
    }
    return ONNXC_OK;
  }

  onnxc_status stageBuffers(int64_t paddedRowCount) {
    // Device buffers are staged last, so that a failed call keeps no pointer to caller memory.
    uint64_t deviceMask = 0;  // Caches the driver's answers for the first 64 buffers.
    ONNXC_TRY(forEachTensor([&](const abi::Tensor& tensor, size_t index) {
      bool isOnDevice = platform::isOnDevice(instance, buffers[index]);
      if (index < 64) deviceMask |= uint64_t{isOnDevice} << index;
      if (!isFromCaller(tensor)) return ONNXC_OK;
      auto stage = [&](void* rows) { return stageHostBuffer(tensor, rows, paddedRowCount); };
      if (!isOnDevice) return stage(buffers[index].data);
      if (!getLayout(tensor).hasPadding()) return ONNXC_OK;
      return platform::accessOnHost(instance, buffers[index], /*isOutput=*/false, stage);
    }));
    return forEachTensor([&](const abi::Tensor& tensor, size_t index) {
      if (isFromCaller(tensor) &&
          (index < 64 ? deviceMask >> index & 1 : platform::isOnDevice(instance, buffers[index])) &&
          !getLayout(tensor).hasPadding())
        platform::stageFromDevice(instance, tensor, buffers[index].data, rowCount);
      return ONNXC_OK;
    });
  }

  onnxc_status stageHostBuffer(const abi::Tensor& tensor, const void* rows,
                               int64_t paddedRowCount) {
    SequenceLayout layout = getLayout(tensor);
    int64_t rowBytes = layout.getRowBytes();
    ONNXC_TRY(checkValues(tensor, Constraint::getForTensor(tensor, objective), rows,
                          rowCount * rowBytes));
    uint8_t* batch = state.stageTensor(tensor);
    const TypeInfo& type = getStorageType(tensor);
    type.getDecoder(tensor.elementType)(rows, batch, rowCount * rowBytes / type.bytes);
    layout.padRows(batch, rowCount);
    fillPaddingRows(batch, layout.getPaddedRowBytes(), rowCount, paddedRowCount);
    return ONNXC_OK;
  }

  onnxc_status fillBuffer(const abi::Tensor& tensor, onnxc_buffer buffer) {
    SequenceLayout layout = getLayout(tensor);
    if (!layout.hasPadding()) return platform::copyTensorOut(instance, tensor, buffer), ONNXC_OK;
    return platform::accessOnHost(instance, buffer, /*isOutput=*/true, [&](void* rows) {
      layout.cropRows(state.fetchTensor(tensor), rowCount,
                      BufferWriter{rows, static_cast<int64_t>(buffer.bytes)});
      return ONNXC_OK;
    });
  }

  abi::List<Role> roles;
  const abi::Objective* objective;  ///< Null in prediction.
  const onnxc_buffer* buffers;
};

}  // namespace onnxc::runtime
