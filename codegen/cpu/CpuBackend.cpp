// The CPU's pipeline. LLVM compiles the kernels in parallel, a few to an object.
#include "codegen/cpu/CpuBackend.h"

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"
#include "mlir/IR/Threading.h"

#include "codegen/LlvmLowering.h"
#include "codegen/ModelDescriptor.h"
#include "codegen/cpu/AmxMatmulEmitter.h"
#include "codegen/cpu/CpuCostModel.h"
#include "codegen/cpu/CpuPasses.h"
#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Kernel.h"

namespace onnxc::cpu {
namespace {

constexpr size_t kernelsPerObject = 4;

void setFunctionAttributes(llvm::Module& module, const Target& target) {
  for (llvm::Function& function : module) {
    if (function.isDeclaration()) continue;
    function.setVisibility(llvm::GlobalValue::HiddenVisibility);
    function.setDoesNotThrow();
    function.addFnAttr("tune-cpu", target.cpu);
    // Without these LLVM halves vectors on processors that it thinks prefer narrow ones.
    std::string bits = std::to_string(32 * target.registers.lanes);
    function.addFnAttr("prefer-vector-width", bits);
    function.addFnAttr("min-legal-vector-width", bits);
  }
}

}  // namespace

CpuBackend::CpuBackend(Target target, Precision precision, bool emitsSource)
    : target(std::move(target)), usesBf16(precision == Precision::Bf16), emitsSource(emitsSource) {
  RegisterFile& registers = this->target.registers;
  registers.hasDot &= !emitsSource;
  registers.hasAmx &= usesBf16 && !emitsSource;
  // The runtime requests the permission to use AMX only for a variant that lists it.
  if (!registers.hasAmx)
    std::erase_if(this->target.features, [](StringRef name) { return name.starts_with("amx-"); });
}

TargetInfo CpuBackend::getTargetInfo() const {
  return {.minAttentionBlockQueries = 32,
          .maxFusedHeadSize = 0,
          .minLogitChunkRows = 256,  // Each chunk reads all the weights.
          .minUncachedElements = 2 * l2Elements,
          .boundsLoops = true,
          .recomputesCheapActivations = true};
}

void CpuBackend::addPlanningPasses(OpPassManager& passes) const {
  int64_t lanes = target.registers.lanes;
  int64_t panelWidth = lanes * (target.registers.count >= 32 ? 4 : 2);
  passes.addPass(createCpuExpandContractions({lanes, panelWidth, usesBf16}));
  passes.addPass(createLayerFuse({getTargetInfo().minUncachedElements}));
  passes.addPass(createKernelInferBounds());
  passes.addPass(createCpuAssignLayouts({lanes, panelWidth, usesBf16}));
  if (usesBf16)
    passes.addPass(createCpuPackBf16({lanes, target.registers.hasAmx ? amxBlockSide : panelWidth}));
  passes.addPass(createKernelPrepack());
  passes.addPass(createCpuTileBatch({lanes}));
  passes.addPass(createKernelPlan());
}

void CpuBackend::addLoweringPasses(OpPassManager& passes) const {
  auto [lanes, registerCount, hasDot, hasAmx] = target.registers;
  if (usesBf16) passes.addPass(createCpuPairBf16());
  passes.addPass(createKernelOutline());
  passes.addPass(createKernelToCpu({lanes, registerCount, hasDot, hasAmx, emitsSource}));
}

llvm::Expected<Backend::Objects> CpuBackend::emitObjects(ModuleOp module, StringRef modelFile,
                                                         CodeFormat format) const {
  if (format == CodeFormat::Ptx) return llvm::createStringError("--emit ptx needs --target cuda");
  auto toAttr = [&](StringRef text) { return StringAttr::get(module.getContext(), text); };
  layer::setTypedAttr<kernel::CpuTargetAttr>(module, toAttr(target.cpu),
                                             map_to_vector(target.features, toAttr));

  auto kernels =
      filter_to_vector(module.getOps<func::FuncOp>(), [](func::FuncOp f) { return f.isPrivate(); });
  size_t groupSize =
      format == CodeFormat::Object ? kernelsPerObject : std::max<size_t>(kernels.size(), 1);
  std::vector<OwningOpRef<ModuleOp>> modules;
  for (auto [index, kernel] : enumerate(kernels)) {
    if (index % groupSize == 0) modules.emplace_back(ModuleOp::create(module.getLoc()));
    kernel->moveBefore(modules.back()->getBody(), modules.back()->getBody()->end());
  }
  if (modules.empty()) modules.emplace_back(ModuleOp::create(module.getLoc()));

  loadLlvmDialects(*module.getContext());
  Objects results(modules.size());
  LogicalResult status =
      failableParallelForEachN(module.getContext(), 0, modules.size(), [&](size_t index) {
        llvm::LLVMContext context;
        std::unique_ptr<llvm::TargetMachine> machine = target.createTargetMachine();
        std::unique_ptr<llvm::Module> code = translateToLlvm(*modules[index], context, *machine);
        if (!code) return failure();
        setFunctionAttributes(*code, target);
        optimizeModule(*code, *machine);
        if (index == 0) emitDescriptor(module, modelFile, *code);
        results[index] = format == CodeFormat::LlvmIr
                             ? printModule(*code)
                             : emitCode(*code, *machine, llvm::CodeGenFileType::ObjectFile);
        return success();
      });
  if (failed(status))
    return llvm::createStringError("internal error: a kernel did not lower to LLVM");
  return results;
}

}  // namespace onnxc::cpu
