// `kernel-to-cuda`: emits a GPU kernel for each distinct group of overlapping launches. Each image
// of a kernel is a module of its own, inside the module `@hopper` or `@portable`.
#include <deque>
#include <map>
#include <numbers>

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Threading.h"

#include "codegen/MathApproximations.h"
#include "codegen/ModelDescriptor.h"
#include "codegen/cuda/CudaBackend.h"
#include "codegen/cuda/CudaPasses.h"
#include "codegen/cuda/Emitter.h"
#include "codegen/cuda/ServiceKernel.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {

#define GEN_PASS_DEF_KERNELTOCUDA
#include "codegen/cuda/CudaPasses.h.inc"

namespace {

/// One nest of a kernel.
struct KernelPart {
  StringRef callee;
  bool storesGlobals;

  bool operator<(const KernelPart& other) const {
    return std::tie(callee, storesGlobals) < std::tie(other.callee, other.storesGlobals);
  }
};

struct LoweredNest {
  LoweredNest(NestOp nest, Precision precision)
      : info(nest), emitter(createEmitter(info, precision)) {}

  bool continues() const { return NestOp(info.nest).getContinues(); }

  NestInfo info;
  std::unique_ptr<Emitter> emitter;
};

/// The hardware's 2ˣ is far more accurate than tf32, and a fifth of a polynomial's instructions.
void useHardwareExp(NestOp nest) {
  for (math::ExpOp op : make_early_inc_range(nest.getOps<math::ExpOp>())) {
    ImplicitLocOpBuilder builder(op.getLoc(), op);
    Value scale =
        builder.create<arith::ConstantOp>(builder.getF32FloatAttr(std::numbers::log2e_v<float>));
    op.replaceAllUsesWith(
        builder.create<math::Exp2Op>(builder.create<arith::MulFOp>(op.getOperand(), scale))
            .getResult());
    op.erase();
  }
}

class CudaLowering {
 public:
  CudaLowering(ModuleOp module, const Target& target) : module(module), target(target) {}

  void run() {
    MathApproximator approximator(module.getContext());
    SmallVector<SmallVector<LaunchOp>> groups;
    for (auto function : module.getOps<func::FuncOp>()) {
      for (auto nest : function.getOps<NestOp>()) {
        if (target.precision != Precision::Fp32) useHardwareExp(nest);
        approximator.expandOps(*nest.getBody());
        nests.try_emplace(function.getName(), nest, target.precision);
      }
      for (auto launch : function.getOps<LaunchOp>())
        if (!launch.getSignature())
          (launch.getOverlaps() ? groups.back() : groups.emplace_back()).push_back(launch);
    }
    for (ArrayRef<LaunchOp> group : groups) mergeLaunches(group);
    emitImages();
    for (auto& entry : nests) entry.second.info.nest->getParentOp()->erase();
  }

 private:
  struct Kernel {
    std::string name;
    SmallVector<KernelPart> parts;
    size_t offsetCount;
  };

  void mergeLaunches(ArrayRef<LaunchOp> group) {
    int64_t scratchOffset = layer::getTypedAttr<ArenaInfoAttr>(module).getScratchOffset();
    SmallVector<KernelPart> parts;
    llvm::SetVector<StringRef> labels;
    SmallVector<int64_t> offsets;
    std::map<int64_t, int64_t> bufferBytes;  // By offset.
    int64_t flops = 0, blockCount = 0;
    for (LaunchOp launch : group) {
      const LoweredNest& nest = nests.at(launch.getCallee());
      KernelPart& part = parts.emplace_back(launch.getCallee(), false);
      for (const Access& access : nest.info.accesses) {
        int64_t offset = launch.getOffsets()[cast<BlockArgument>(access.buffer).getArgNumber()];
        part.storesGlobals |= access.isStore() && offset < scratchOffset;
        bufferBytes[offset] =
            std::max(bufferBytes[offset],
                     nest.info.getFootprint(access, nest.info.extents) * access.getElementBytes());
      }
      labels.insert(launch.getLabel());
      append_range(offsets, launch.getOffsets());
      flops += launch.getFlopsAttr().getInt();
      blockCount += nest.continues() ? 0 : nest.emitter->getBlockCount();
    }
    int64_t bytes = 0;
    for (auto [offset, size] : bufferBytes) bytes += size;
    auto [entry, isNew] = kernelIndices.try_emplace(parts, kernels.size());
    if (isNew)
      kernels.push_back({"fused_" + std::to_string(kernels.size()), parts, offsets.size()});
    OpBuilder builder(group[0]);
    auto merged = builder.create<LaunchOp>(group[0]->getLoc(), llvm::join(labels, " | "),
                                           kernels[entry->second].name, offsets, blockCount, flops,
                                           bytes, /*overlaps=*/false, nullptr, nullptr);
    auto describePart = [&](LaunchOp launch) {
      return LaunchPartAttr::get(launch.getContext(), launch.getLabelAttr(),
                                 launch.getOffsetsAttr());
    };
    if (group.size() > 1)
      layer::setTypedAttr<LaunchPartsAttr>(merged, map_to_vector(group, describePart));
    for (LaunchOp launch : group) launch.erase();
  }

  void emitImages() {
    auto addModule = [&](ModuleOp parent, StringRef name) {
      parent.push_back(ModuleOp::create(module.getLoc(), name));
      return cast<ModuleOp>(parent.getBody()->back());
    };
    ModuleOp hopperImages = addModule(module, hopperModuleName);
    ModuleOp portableImages = addModule(module, portableModuleName);
    SmallVector<std::tuple<const Kernel*, ModuleOp, ModuleOp>> jobs;
    auto addJob = [&](const Kernel* kernel, StringRef name) {
      jobs.emplace_back(kernel, addModule(hopperImages, name), addModule(portableImages, name));
    };
    addJob(nullptr, abi::cuda::serviceKernel);
    for (const Kernel& kernel : kernels) addJob(&kernel, kernel.name);

    parallelForEach(module.getContext(), jobs, [&](const auto& job) {
      auto [kernel, hopperImage, portableImage] = job;
      auto emitImage = [&](ModuleOp image, Architecture architecture) {
        kernel ? emitKernel(image, *kernel, architecture) : emitServiceKernel(image, architecture);
      };
      // The default target keeps the smallest binary.
      if (target.capability >= 80 && target.capability <= hopper.capability)
        emitImage(hopperImage, hopper);
      if (target.isHopperOnly) return;
      // For sm_90 the two images differ only where Hopper's uses wgmma.
      if (target.capability == hopper.capability &&
          !layer::getTypedAttr<GpuResourcesAttr>(
               *hopperImage.template getOps<func::FuncOp>().begin())
               .getNeedsHopper())
        return portableImage.getBodyRegion().takeBody(hopperImage.getBodyRegion());
      emitImage(portableImage, {target.capability});
    });
    for (ModuleOp images : {hopperImages, portableImages})
      for (ModuleOp image : make_early_inc_range(images.getOps<ModuleOp>()))
        if (image.getBodyRegion().empty() || image.getBody()->empty()) image.erase();
  }

  /// The kernel's blocks are partitioned among its chains of nests.
  void emitKernel(ModuleOp image, const Kernel& kernel, Architecture architecture) const {
    KernelBuilder builder(image, kernel.name, kernel.offsetCount, architecture);
    builder.resources.minBlocksPerSm = std::numeric_limits<int64_t>::max();
    ValueRange offsets = builder.parameters.drop_front();
    int64_t firstBlock = 0;
    for (ArrayRef parts = kernel.parts; !parts.empty();) {
      size_t chainLength = 1;
      while (chainLength < parts.size() && nests.at(parts[chainLength].callee).continues())
        ++chainLength;
      int64_t blockCount = nests.at(parts[0].callee).emitter->getBlockCount();
      Value block =
          builder.create<arith::SubIOp>(builder.getBlockIndex(), builder.getInt32(firstBlock));
      builder.emitIf(builder.create<arith::CmpIOp>(arith::CmpIPredicate::ult, block,
                                                   builder.getInt32(blockCount)),
                     [&] { emitChain(builder, parts.take_front(chainLength), block, offsets); });
      firstBlock += blockCount;
      parts = parts.drop_front(chainLength);
    }
    builder.finish();
  }

  /// Takes its buffers from the front of `offsets`.
  void emitChain(KernelBuilder& builder, ArrayRef<KernelPart> chain, Value block,
                 ValueRange& offsets) const {
    Value arena = builder.parameters[0];
    builder.waitForPreviousKernel();
    // Steps that were queued behind a fault may compute anything, but must not change the state.
    static_assert(offsetof(abi::cuda::Header, errorCode) == 0);
    Value hasNoError = builder.create<arith::CmpIOp>(
        arith::CmpIPredicate::eq, builder.load(builder.builder.getI64Type(), arena),
        builder.getInt64(0));
    for (const KernelPart& part : chain) {
      const LoweredNest& nest = nests.at(part.callee);
      size_t bufferCount = nest.info.nest->getBlock()->getNumArguments();
      Values buffers = map_to_vector(offsets.take_front(bufferCount),
                                     [&](Value offset) { return builder.addBytes(arena, offset); });
      offsets = offsets.drop_front(bufferCount);
      if (&part != chain.begin()) builder.synchronizeBlock();
      nest.emitter->emit(builder, buffers, block,
                         part.storesGlobals ? hasNoError : builder.getTrue());
      builder.resources.minBlocksPerSm =
          std::min(builder.resources.minBlocksPerSm, nest.emitter->getMinBlocksPerSm());
    }
  }

  ModuleOp module;
  Target target;
  std::map<StringRef, LoweredNest> nests;
  std::deque<Kernel> kernels;
  std::map<SmallVector<KernelPart>, size_t> kernelIndices;
};

struct KernelToCudaPass : impl::KernelToCudaBase<KernelToCudaPass> {
  using Base::Base;

  void runOnOperation() override {
    CudaLowering(getOperation(), {capability, precision, isHopperOnly}).run();
  }
};

}  // namespace
}  // namespace onnxc::cuda
