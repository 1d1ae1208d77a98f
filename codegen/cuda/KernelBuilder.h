// The things that device code does beyond arithmetic and memory, as NVVM intrinsics.
#pragma once

#include "codegen/cuda/CudaTarget.h"

namespace onnxc::cuda {

using abi::cuda::blockThreads;
constexpr int64_t warpThreads = 32;
constexpr int64_t blockWarps = blockThreads / warpThreads;

using Values = llvm::SmallVector<mlir::Value>;

/// The fields of `kernel::GpuResourcesAttr`, while the kernel is being built.
struct KernelResources {
  int64_t sharedBytes = 0;
  int64_t minBlocksPerSm = 1;  ///< Limits the registers of a thread.
  bool needsHopper = false;
};

/// Builds the body of one kernel.
class KernelBuilder {
 public:
  /// Starts a kernel at the end of `module`, whose parameters are a pointer and then i64s.
  KernelBuilder(ModuleOp module, StringRef name, size_t integerCount, Architecture architecture);
  /// Also turns each `math.exp2` into `approximateExp2`.
  void finish();

  template <typename Op, typename... Arguments>
  Value create(Arguments... arguments) {
    return builder.create<Op>(arguments...);
  }
  Value getInt32(int64_t value);
  Value getInt64(int64_t value);
  Value getFloat(double value);
  Value getTrue();

  //===- Threads -----------------------------------------------------------------------------===//

  Value getThreadIndex();
  Value getBlockIndex();
  void synchronizeBlock();
  /// Must precede every access to the arena. The next kernel may then be scheduled.
  void waitForPreviousKernel();
  /// The value of the lane whose index differs from this one's in the bits of `mask`.
  Value shuffleXor(Value value, int64_t mask);
  /// An i32 with the condition of each lane in its bit.
  Value ballot(Value condition);

  //===- Memory ------------------------------------------------------------------------------===//

  void reserveShared(int64_t bytes);
  Value getSharedAddress(Value byteOffset);
  Value addBytes(Value pointer, Value byteOffset);
  Value addBytes(Value pointer, int64_t byteOffset);
  /// A vector must be aligned to its size, or to 16 bytes if it is larger.
  Value load(Type type, Value pointer);
  void store(Value value, Value pointer);
  /// Of adjacent floats, as one vector.
  Values loadFloats(int64_t count, Value pointer);
  void storeFloats(ValueRange floats, Value pointer);

  /// Starts a copy of 4, 8 or 16 bytes to shared memory, or of zeros unless `isValid`.
  void copyAsync(Value to, Value from, int64_t bytes, Value isValid, bool usesL1);
  void commitCopies();
  /// Waits until at most this many of the thread's committed groups of copies are pending.
  void waitForCopies(int64_t pendingCount);

  //===- Tensor cores ------------------------------------------------------------------------===//

  /// Four 8 × 16-byte matrices, the row addresses of each from eight lanes.
  Values loadMatrices(Value rowAddress, bool transposes);
  /// Rounds one float to tf32, or two to a pair of bf16, in a register for `multiplyFragments`.
  Value packOperand(ValueRange floats);
  /// A warp's c += a · bᵀ on 16 × 16 results, as two of PTX's mma.m16n8k8 (tf32) or mma.m16n8k16
  /// (bf16). `a` and `b` both have the layout of its A operand.
  void multiplyFragments(Precision precision, ValueRange a, ValueRange b, MutableArrayRef<Value> c);

  /// An operand of wgmma in shared memory, with the 128-byte swizzle.
  struct MatrixDescriptor {
    Value address;
    bool isKMajor;
    int64_t panelBytes;  ///< Unless it is K-major, the distance between runs of 64 elements.
  };
  /// Makes this thread's writes to shared memory visible to wgmma. A barrier must follow.
  void fenceSharedWrites();
  void beginWarpgroupMatmul();
  /// Starts four warps' c + a · b in bf16, of 64 × (2 · c.size()) × 16.
  Values multiplyInWarpgroup(const MatrixDescriptor& a, const MatrixDescriptor& b, ValueRange c);
  /// Commits those started so far, runs `meanwhile`, and waits until `c` can be read.
  Values finishWarpgroupMatmul(ValueRange c, function_ref<void()> meanwhile);

  /// 2ˣ within 2 units in the last place, and 0 below 2⁻¹²⁶.
  Value approximateExp2(Value x);
  /// NaN if either is.
  Value getMaximum(Value x, Value y);

  //===- Control flow ------------------------------------------------------------------------===//

  void emitIf(Value condition, function_ref<void()> body);
  Values emitLoop(Value begin, Value end, Value step, ValueRange carried,
                  function_ref<Values(Value, ValueRange)> body);

  ImplicitLocOpBuilder builder;
  const Architecture architecture;
  ValueRange parameters;
  KernelResources resources;

 private:
  Value callIntrinsic(StringRef name, Type result = {}, ValueRange operands = {});
  /// PTX with side effects, in which `$0`... are the accumulators, and the inputs follow at twice
  /// their number.
  Values emitAssembly(const std::string& text, ValueRange accumulators = {},
                      ValueRange inputs = {});
  Values extractFields(Value structure);
  Value encodeDescriptor(const MatrixDescriptor& matrix);

  func::FuncOp function;
};

}  // namespace onnxc::cuda
