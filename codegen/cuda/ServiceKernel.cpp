// Brings a program its batch and sums up its results, so that the host need not wait for either.
#include "codegen/cuda/ServiceKernel.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include "codegen/cuda/KernelBuilder.h"

using onnxc::abi::cuda::Copy;
using onnxc::abi::cuda::Header;
using onnxc::abi::cuda::ServiceParameters;

namespace onnxc::cuda {
namespace {

using Predicate = arith::CmpIPredicate;

class ServiceBuilder : public KernelBuilder {
 public:
  ServiceBuilder(ModuleOp module, Architecture architecture)
      : KernelBuilder(module, abi::cuda::serviceKernel,
                      sizeof(ServiceParameters) / sizeof(int64_t) - 1, architecture) {}

  void emit() {
    Value block = create<arith::ExtUIOp>(i64, getBlockIndex());
    Value thread = create<arith::ExtUIOp>(i64, getThreadIndex());
    Value arrayCount = getParameter(offsetof(ServiceParameters, arrayCount));
    Value blocksPerArray = getParameter(offsetof(ServiceParameters, blocksPerArray));
    Value array = create<arith::DivUIOp>(block, blocksPerArray);
    Value isLastBlock = create<arith::CmpIOp>(Predicate::eq, array, arrayCount);

    emitIf(create<arith::CmpIOp>(Predicate::ne, array, arrayCount), [&] {
      Value firstUnit = create<arith::AddIOp>(
          multiply(create<arith::RemUIOp>(block, blocksPerArray), blockThreads), thread);
      emitCopy(array, firstUnit, multiply(blocksPerArray, blockThreads));
    });
    emitIf(isLastBlock, [&] {
      emitLoop(thread, getParameter(offsetof(ServiceParameters, scalarCount)),
               getInt64(blockThreads), {}, [&](Value scalar, ValueRange) {
                 emitCopy(create<arith::AddIOp>(arrayCount, scalar), getInt64(0), getInt64(1));
                 return Values();
               });
    });
    waitForPreviousKernel();
    Value addsMetrics =
        create<arith::AndIOp>(equals(thread, blockThreads - 1),
                              equals(getParameter(offsetof(ServiceParameters, hasMetrics)), 1));
    emitIf(create<arith::AndIOp>(isLastBlock, addsMetrics), [&] { emitMetrics(); });
    finish();
  }

 private:
  Value getParameter(size_t offset) { return parameters[offset / sizeof(int64_t)]; }
  Value equals(Value x, int64_t constant) {
    return create<arith::CmpIOp>(Predicate::eq, x, getInt64(constant));
  }
  Value multiply(Value x, int64_t constant) { return create<arith::MulIOp>(x, getInt64(constant)); }

  void emitMetrics() {
    Value arena = parameters[0];
    Type f64 = builder.getF64Type();
    auto loadScalar = [&](Type type, size_t parameter) {
      return load(type, addBytes(arena, getParameter(parameter)));
    };
    auto loadMetric = [&](size_t parameter) {
      return create<arith::ExtFOp>(f64, loadScalar(builder.getF32Type(), parameter));
    };
    Value errorCode = loadScalar(i64, offsetof(ServiceParameters, errorCode));
    Value weight = loadMetric(offsetof(ServiceParameters, lossWeight));
    Value zero = create<arith::ConstantOp>(builder.getF64FloatAttr(0));
    // The mean of no elements may be NaN.
    Value weightedLoss = create<arith::SelectOp>(
        create<arith::CmpFOp>(arith::CmpFPredicate::OGT, weight, zero),
        create<arith::MulFOp>(loadMetric(offsetof(ServiceParameters, loss)), weight), zero);
    SmallVector<std::pair<int64_t, Value>> totals{
        {offsetof(Header, runCount), getInt64(1)},
        {offsetof(Header, weightedLoss), weightedLoss},
        {offsetof(Header, weight), weight},
        {offsetof(Header, correctCount), loadMetric(offsetof(ServiceParameters, correctCount))},
        {offsetof(Header, labelCount), loadMetric(offsetof(ServiceParameters, labelCount))}};
    for (auto& [field, total] : totals) {
      Value before = load(total.getType(), addBytes(arena, field));
      total = total.getType() == i64 ? create<arith::AddIOp>(before, total)
                                     : create<arith::AddFOp>(before, total);
    }
    Value firstError = addBytes(arena, offsetof(Header, errorCode));
    emitIf(equals(load(i64, firstError), 0), [&] {
      store(errorCode, firstError);
      emitIf(equals(errorCode, 0), [&] {
        for (auto [field, total] : totals) store(total, addBytes(arena, field));
      });
    });
  }

  /// The thread copies every `unitStep`th unit from `firstUnit`. No kernel writes a source, so it
  /// can load while the previous kernel still runs.
  void emitCopy(Value copyIndex, Value firstUnit, Value unitStep) {
    Type pointer = parameters[0].getType();
    auto toPointer = [&](Value address) { return create<LLVM::IntToPtrOp>(pointer, address); };
    Value copy = addBytes(toPointer(getParameter(offsetof(ServiceParameters, copies))),
                          multiply(copyIndex, sizeof(Copy)));
    auto loadField = [&](int64_t offset) { return load(i64, addBytes(copy, offset)); };
    Value to = toPointer(loadField(offsetof(Copy, to)));
    Value from = toPointer(loadField(offsetof(Copy, from)));
    Value rowIndices = loadField(offsetof(Copy, rowIndices));
    Value rowUnits = loadField(offsetof(Copy, rowUnits));
    Value unitCount = create<arith::MulIOp>(loadField(offsetof(Copy, rowCount)), rowUnits);
    Value unitBytes = loadField(offsetof(Copy, unitBytes));
    for (int64_t bytes : {16, 4, 1}) {
      Type unit = bytes == 16 ? Type(VectorType::get(4, builder.getI32Type()))
                              : builder.getIntegerType(8 * bytes);
      emitIf(equals(unitBytes, bytes), [&] {
        emitLoop(firstUnit, unitCount, unitStep, {}, [&](Value position, ValueRange) {
          Value indexAddress =
              addBytes(toPointer(rowIndices),
                       multiply(create<arith::DivUIOp>(position, rowUnits), sizeof(int64_t)));
          Value hasNoIndices = equals(rowIndices, 0);
          Value rowIndex = load(i64, create<LLVM::SelectOp>(hasNoIndices, copy, indexAddress));
          Value source = create<arith::AddIOp>(
              create<arith::MulIOp>(create<arith::SelectOp>(hasNoIndices, getInt64(0), rowIndex),
                                    rowUnits),
              create<arith::RemUIOp>(position, rowUnits));
          Value value = load(unit, addBytes(from, multiply(source, bytes)));
          waitForPreviousKernel();
          store(value, addBytes(to, multiply(position, bytes)));
          return Values();
        });
      });
    }
  }

  Type i64 = builder.getI64Type();
};

}  // namespace

void emitServiceKernel(ModuleOp module, Architecture architecture) {
  ServiceBuilder(module, architecture).emit();
}

}  // namespace onnxc::cuda
