// The CUDA pipeline, which ends in LLVM's NVPTX back end. The driver compiles the PTX when a
// trainer starts.
#include "codegen/cuda/CudaBackend.h"

#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "mlir/IR/Threading.h"

#include "codegen/LlvmLowering.h"
#include "codegen/ModelDescriptor.h"
#include "codegen/cpu/CpuTarget.h"
#include "codegen/cuda/CudaCostModel.h"
#include "codegen/cuda/CudaPasses.h"
#include "codegen/cuda/KernelBuilder.h"
#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Kernel.h"

namespace onnxc::cuda {
namespace {

std::unique_ptr<llvm::TargetMachine> createTargetMachine(Architecture architecture) {
  // PTX runs on all later GPUs. Version 8.0 is the first with wgmma, and that of CUDA 12.0.
  int capability = 0;
  for (int known : {75, 80, 86, 89, 90})
    if (known <= architecture.capability) capability = known;
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Standard;
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(
              triple, fmt::format("sm_{}{}", capability, architecture.isHopper ? "a" : ""),
              "+ptx80", options, std::nullopt, std::nullopt, llvm::CodeGenOptLevel::Default));
}

/// Null on failure.
kernel::GpuImageAttr compileImage(ModuleOp image, Architecture architecture, bool keepsIr) {
  llvm::StringMap<kernel::GpuResourcesAttr> resources;
  int64_t sharedBytes = 0;
  for (auto kernel : image.getOps<func::FuncOp>())
    sharedBytes =
        (resources[kernel.getName()] = layer::getTypedAttr<onnxc::kernel::GpuResourcesAttr>(kernel))
            .getSharedBytes();
  llvm::LLVMContext context;
  std::unique_ptr<llvm::TargetMachine> nvptx = createTargetMachine(architecture);
  std::unique_ptr<llvm::Module> code = translateToLlvm(image, context, *nvptx);
  if (!code) return nullptr;
  for (const auto& [name, kernel] : resources) {
    llvm::Function* function = code->getFunction(name);
    function->setCallingConv(llvm::CallingConv::PTX_Kernel);
    function->addFnAttr("nvvm.maxntid", std::to_string(blockThreads));
    // Left to itself, ptxas may spill to fit more blocks on a multiprocessor than we need. Without
    // cp.async, operands pass through registers.
    function->addFnAttr(
        "nvvm.minctasm",
        std::to_string(architecture.hasAsyncCopy() ? kernel.getMinBlocksPerSm() : 1));
  }
  // Addresses have terms that LICM can hoist only after reassociation.
  optimizeModule(*code, *nvptx, "reassociate,early-cse,");
  SmallString<0> text =
      keepsIr ? printModule(*code) : emitCode(*code, *nvptx, llvm::CodeGenFileType::AssemblyFile);
  return kernel::GpuImageAttr::get(image.getContext(), StringAttr::get(image.getContext(), text),
                                   sharedBytes);
}

/// All of the images as one.
OwningOpRef<ModuleOp> mergeImages(ModuleOp images) {
  OwningOpRef merged = ModuleOp::create(images.getLoc());
  for (ModuleOp image : images.getOps<ModuleOp>())
    for (Operation& op : make_early_inc_range(image))
      if (isa<func::FuncOp>(op) || merged->getBody()->empty())
        op.moveBefore(merged->getBody(), merged->getBody()->end());
  return merged;
}

/// The descriptor holds no code, so the oldest processor will do.
SmallString<0> compileDescriptor(ModuleOp module, StringRef modelFile) {
  std::unique_ptr<llvm::TargetMachine> host =
      llvm::cantFail(cpu::Target::resolve("x86-64")).createTargetMachine();
  llvm::LLVMContext context;
  llvm::Module code("descriptor", context);
  code.setTargetTriple(host->getTargetTriple());
  code.setDataLayout(host->createDataLayout());
  emitDescriptor(module, modelFile, code);
  return emitCode(code, *host, llvm::CodeGenFileType::ObjectFile);
}

}  // namespace

TargetInfo CudaBackend::getTargetInfo() const {
  return {.minAttentionBlockQueries = 128,  // Each block costs launches.
          .maxFusedHeadSize = getMaxFusedHeadSize(target.precision),
          .minLogitChunkRows = 4096,  // Each chunk reads and writes the whole weight gradient.
          .minUncachedElements = minBandwidthBoundElements};
}

void CudaBackend::addPlanningPasses(OpPassManager& passes) const {
  passes.addPass(createCudaFuseAttention({target.precision}));
  passes.addPass(createCudaExpandContractions({target.precision}));
  passes.addPass(createLayerFuse({getTargetInfo().minUncachedElements}));
  passes.addPass(createCudaAssignLayouts());
  if (target.precision == Precision::Bf16) passes.addPass(createCudaStoreBf16());
  passes.addPass(createKernelPrepack());
  passes.addPass(createCudaScheduleLaunches({target.precision}));
  passes.addPass(createKernelPlan());
}

void CudaBackend::addLoweringPasses(OpPassManager& passes) const {
  passes.addPass(createKernelOutline());
  passes.addPass(createKernelToCuda({target.precision, target.capability, target.isHopperOnly}));
}

llvm::Expected<Backend::Objects> CudaBackend::emitObjects(ModuleOp module, StringRef modelFile,
                                                          CodeFormat format) const {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  MLIRContext* context = module.getContext();
  loadLlvmDialects(*context);
  auto reportFailure = [] {
    return llvm::createStringError("internal error: a kernel did not lower to LLVM");
  };
  auto hopperImages = module.lookupSymbol<ModuleOp>(hopperModuleName);
  auto portableImages = module.lookupSymbol<ModuleOp>(portableModuleName);
  auto getArchitecture = [&](Operation* images) {
    return images == hopperImages ? hopper : Architecture{target.capability};
  };
  if (format != CodeFormat::Object) {
    ModuleOp images = target.isHopperOnly ? hopperImages : portableImages;
    kernel::GpuImageAttr all =
        compileImage(*mergeImages(images), getArchitecture(images), format == CodeFormat::LlvmIr);
    if (!all) return reportFailure();
    return std::vector{SmallString<0>(all.getPtx())};
  }

  SmallVector<std::pair<ModuleOp, kernel::GpuImageAttr>> jobs;
  for (ModuleOp images : {portableImages, hopperImages})
    for (ModuleOp image : images.getOps<ModuleOp>()) jobs.emplace_back(image, nullptr);
  parallelForEach(context, jobs, [&](auto& job) {
    job.second =
        compileImage(job.first, getArchitecture(job.first->getParentOp()), target.isEmulated);
  });
  llvm::MapVector<StringAttr, kernel::GpuKernelAttr> kernels;
  for (auto [image, compiled] : jobs) {
    if (!compiled) return reportFailure();
    StringAttr symbol = image.getSymNameAttr();
    kernel::GpuKernelAttr& entry = kernels[symbol];
    // The portable image serves Hopper too, unless that has its own.
    bool isPortable = image->getParentOp() == portableImages;
    entry = kernel::GpuKernelAttr::get(context, symbol,
                                       isPortable ? compiled
                                       : entry    ? entry.getPortable()
                                                  : nullptr,
                                       compiled);
  }
  layer::setTypedAttr<kernel::GpuTargetAttr>(module, target.capability,
                                             to_vector(make_second_range(kernels)));
  return std::vector{compileDescriptor(module, modelFile)};
}

}  // namespace onnxc::cuda
