// Schedules and emits every kernel function.
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Threading.h"

#include "codegen/MathApproximations.h"
#include "codegen/ReductionStages.h"
#include "codegen/cpu/CpuPasses.h"
#include "codegen/cpu/LoopBounds.h"
#include "codegen/cpu/LoopEmitter.h"

namespace onnxc::cpu {

#define GEN_PASS_DEF_KERNELTOCPU
#include "codegen/cpu/CpuPasses.h.inc"

namespace {

int64_t lowerKernel(func::FuncOp function, RegisterFile registerFile, const KernelUsage& usage,
                    const MathApproximator* approximator) {
  auto nest = *function.getOps<kernel::NestOp>().begin();
  Schedule schedule = createSchedule(nest, registerFile, usage);
  while (replaceBoundsWithMasks(nest, schedule.vectorLoop))
    schedule = createSchedule(nest, registerFile, usage);
  spillExpensiveValue(nest);
  if (approximator) approximator->expandOps(*nest.getBody());

  ImplicitLocOpBuilder builder(UnknownLoc::get(function.getContext()), function.getContext());
  Type pointer = builder.getType<LLVM::LLVMPointerType>();
  Type integerType = builder.getI64Type();
  SmallVector<Type> arguments{pointer, pointer, integerType, integerType, pointer};
  Block* body = builder.createBlock(&function.front(), arguments,
                                    SmallVector<Location>(arguments.size(), builder.getLoc()));
  SmallVector<Value> buffers;
  for (BlockArgument buffer : nest->getBlock()->getArguments()) {
    LLVM::GEPArg position(static_cast<int32_t>(buffer.getArgNumber()));
    Value offset = builder.create<LLVM::LoadOp>(
        integerType,
        builder.create<LLVM::GEPOp>(pointer, integerType, body->getArgument(1), position));
    Value memory = body->getArgument(kernel::isPrivateBuffer(buffer) ? 4 : 0);
    buffers.push_back(builder.create<LLVM::GEPOp>(pointer, builder.getI8Type(), memory, offset));
  }
  emitTasks(builder, kernel::NestInfo(nest), schedule, buffers, body->getArgument(2),
            body->getArgument(3));
  builder.create<func::ReturnOp>();
  nest->getBlock()->erase();
  function.setFunctionType(builder.getFunctionType(arguments, {}));
  return schedule.countTasks();
}

void recordUsage(func::FuncOp program, DenseMap<StringAttr, KernelUsage>& usages) {
  constexpr size_t minSharingLaunches = 8;
  // A program of a few microseconds would spend longer passing its data between cores.
  constexpr uint64_t minParallelCycles = 80'000, flopsPerCycle = 24, bytesPerCycle = 32;
  uint64_t cycles = 0;
  DenseMap<StringAttr, SmallVector<ArrayRef<int64_t>>> offsets;
  program.walk([&](kernel::LaunchOp launch) {
    cycles += launch.getFlops() / flopsPerCycle + launch.getBytes() / bytesPerCycle;
    offsets[launch.getCalleeAttr().getAttr()].push_back(launch.getOffsets());
  });
  for (const auto& [callee, launches] : offsets) {
    KernelUsage& usage = usages[callee];
    usage.isParallel |= cycles > minParallelCycles;
    for (unsigned argument : seq(launches.size() < minSharingLaunches ? 0 : launches[0].size()))
      if (all_of(ArrayRef(launches).take_front(minSharingLaunches),
                 [&](ArrayRef<int64_t> other) { return other[argument] == launches[0][argument]; }))
        usage.sharedArguments.push_back(argument);
  }
}

struct KernelToCpuPass : impl::KernelToCpuBase<KernelToCpuPass> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<func::FuncOp> kernels;
    DenseMap<StringAttr, int64_t> tasks;
    DenseMap<StringAttr, KernelUsage> usages;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      recordUsage(function, usages);
      if (function.getOps<kernel::NestOp>().empty()) continue;
      kernels.push_back(function);
      tasks[function.getNameAttr()] = 1;
    }
    MathApproximator approximator(&getContext());
    parallelForEach(&getContext(), kernels, [&](func::FuncOp function) {
      tasks.find(function.getNameAttr())->second =
          lowerKernel(function, {lanes, registerCount, hasDot, hasAmx},
                      usages.lookup(function.getNameAttr()), keepsCalls ? nullptr : &approximator);
    });
    getOperation().walk([&](kernel::LaunchOp launch) {
      launch.setTasks(tasks.lookup_or(launch.getCalleeAttr().getAttr(), 1));
    });
  }
};

}  // namespace
}  // namespace onnxc::cpu
