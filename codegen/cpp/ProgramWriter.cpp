// A kernel is named after the layers of its first launch, and its parameters after their tensors.
#include "codegen/cpp/ProgramWriter.h"

#include <map>

#include "llvm/ADT/StringSet.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/RegionUtils.h"

#include "codegen/Identifiers.h"
#include "codegen/MathApproximations.h"
#include "codegen/cpp/KernelTranslator.h"
#include "dialects/kernel/Kernel.h"
#include "dialects/layer/Layer.h"

using namespace onnxc::kernel;

namespace onnxc::cpp {
namespace {

constexpr size_t maxNameLength = 72;

/// The prefix prevents a conflict with a keyword, a macro or a runtime function.
std::string makeUniqueName(llvm::StringSet<>& usedNames, StringRef prefix, StringRef label) {
  std::string stem = sanitizeIdentifier((prefix + "_" + label).str().substr(0, maxNameLength));
  std::string name = stem;
  for (int suffix = 2; !usedNames.insert(name).second; ++suffix)
    name = fmt::format("{}_{}", stem, suffix);
  return name;
}

void simplifyFunction(func::FuncOp function) {
  IRRewriter rewriter(function.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, function);
  (void)runRegionDCE(rewriter, function->getRegions());
}

/// One of a kernel's buffers, as `kernel-to-cpu` finds it: an offset from the arena's start, or
/// from that of the private memory.
struct Buffer {
  LLVM::GEPOp start;
  size_t position;
  std::string element;
  bool isWritten = false;

  bool isPrivate() { return cast<BlockArgument>(start.getBase()).getArgNumber() > 0; }
};

SmallVector<Buffer> collectBuffers(func::FuncOp kernel, int64_t lanes) {
  SmallVector<Buffer> buffers;
  for (auto start : kernel.getOps<LLVM::GEPOp>()) {
    if (!isa<BlockArgument>(start.getBase()) || start.getBase() == kernel.getArgument(1)) continue;
    auto slot = start.getDynamicIndices()[0].getDefiningOp()->getOperand(0);
    Buffer& buffer =
        buffers.emplace_back(start, slot.getDefiningOp<LLVM::GEPOp>().getRawConstantIndices()[0]);
    for (SmallVector<Operation*> users(start->getUsers()); !users.empty();) {
      Operation* user = users.pop_back_val();
      buffer.isWritten |= isa<LLVM::StoreOp>(user);
      if (auto step = dyn_cast<LLVM::GEPOp>(user)) {
        buffer.element = getCppTypeName(step.getElemType(), lanes);
        append_range(users, step->getUsers());
      }
    }
  }
  return buffers;
}

class ProgramWriter {
 public:
  ProgramWriter(ModuleOp module, int64_t lanes)
      : module(module), symbols(module), lanes(lanes), approximator(module.getContext()) {
    for (auto global : module.getOps<GlobalOp>()) globals[*global.getOffset()] = global;
  }

  std::string emitAll() {
    std::string programs;
    for (auto program : module.getOps<func::FuncOp>())
      if (!program.isPrivate())
        programs += fmt::format("\nvoid {}([[maybe_unused]] unsigned char* arena) {{\n{}}}\n",
                                getProgramName(program), emitCalls(program.front(), 1));
    return emitVectorAliases(lanes) + helpers + kernels + programs;
  }

 private:
  struct Kernel {
    std::string name;
    SmallVector<Buffer> buffers;
  };

  ArenaInfoAttr getArena() { return layer::getTypedAttr<ArenaInfoAttr>(module); }

  std::string emitCalls(Block& steps, int64_t tileCount) {
    std::string text;
    for (Operation& op : steps) {
      if (auto batchTile = dyn_cast<BatchTileOp>(op))
        text += fmt::format("  for (int64_t slice = 0; slice < {}; ++slice) {{\n{}  }}\n",
                            batchTile.getSlices(),
                            emitCalls(*batchTile.getBody(), batchTile.getSlicesAttr().getInt()));
      auto launch = dyn_cast<LaunchOp>(op);
      if (!launch) continue;
      Kernel& kernel = kernelsByCallee[launch.getCallee()];
      if (kernel.name.empty()) kernel = defineKernel(launch, tileCount);
      SmallVector<std::string> arguments;
      for (Buffer& buffer : kernel.buffers)
        arguments.push_back(
            fmt::format("at<{}>(arena, {})", buffer.element, getBufferOffset(launch, buffer)));
      if (tileCount > 1) arguments.push_back("slice");
      text += fmt::format("{}  {}({});\n", tileCount > 1 ? "  " : "", kernel.name,
                          fmt::join(arguments, ", "));
    }
    return text;
  }

  int64_t getBufferOffset(LaunchOp launch, Buffer& buffer) {
    return launch.getOffsets()[buffer.position] +
           (buffer.isPrivate() ? getArena().getPrivateOffset() : 0);
  }

  std::string makeParameterName(llvm::StringSet<>& usedNames, int64_t offset, bool isWritten) {
    if (offset >= getArena().getScratchOffset())
      return makeUniqueName(usedNames, "scratch", isWritten ? "out" : "in");
    GlobalOp global = std::prev(globals.upper_bound(offset))->second;
    return makeUniqueName(usedNames, stringifyEnum(global.getInfo().getRole()),
                          global.getInfo().getLabel().getValue());
  }

  Kernel defineKernel(LaunchOp launch, int64_t tileCount) {
    auto function = symbols.lookup<func::FuncOp>(launch.getCallee());
    simplifyFunction(function);
    function.walk([&](Operation* op) {
      if (isPolynomial(op)) defineHelper(op);
    });
    Kernel kernel{makeUniqueName(names, "run", launch.getLabel()), collectBuffers(function, lanes)};

    DenseMap<Value, std::string> texts;
    llvm::StringSet<> usedNames;
    SmallVector<std::string> parameters;
    for (Buffer& buffer : kernel.buffers) {
      texts[buffer.start] =
          makeParameterName(usedNames, getBufferOffset(launch, buffer), buffer.isWritten);
      parameters.push_back(fmt::format("{}{}* {}", buffer.isWritten ? "" : "const ", buffer.element,
                                       texts[buffer.start]));
      Operation* offset = buffer.start.getDynamicIndices()[0].getDefiningOp();
      texts[offset->getResult(0)] = texts[offset->getOperand(0)] = "";
    }
    int64_t tasksPerTile = launch.getTasksAttr().getInt() / tileCount;
    texts[function.getArgument(2)] = tileCount > 1 ? fmt::format("{} * slice", tasksPerTile) : "0";
    texts[function.getArgument(3)] = tileCount > 1 ? fmt::format("{} * (slice + 1)", tasksPerTile)
                                                   : std::to_string(tasksPerTile);
    if (tileCount > 1) parameters.push_back("int64_t slice");
    kernels +=
        fmt::format("\nONNXC_KERNEL void {}(\n    {}) {}", kernel.name,
                    fmt::join(parameters, ",\n    "), emitFunctionBody(function, texts, lanes));
    return kernel;
  }

  void defineHelper(Operation* op) {
    Type type = op->getResult(0).getType();
    std::string signature = fmt::format("{0} {1}({0} x)", getCppTypeName(type, lanes),
                                        op->getName().stripDialect().str());
    if (!names.insert(signature).second) return;
    OpBuilder builder(op->getContext());
    OwningOpRef function =
        builder.create<func::FuncOp>(op->getLoc(), "f", builder.getFunctionType(type, type));
    builder.setInsertionPointToEnd(function->addEntryBlock());
    Operation* call = builder.clone(*op);
    call->setOperands(function->getArguments());
    builder.create<func::ReturnOp>(op->getLoc(), call->getResults());
    approximator.expandOps(function->front());
    simplifyFunction(*function);
    helpers += fmt::format("\nONNXC_INLINE {} {}", signature,
                           emitFunctionBody(*function, {{function->getArgument(0), "x"}}, lanes));
  }

  ModuleOp module;
  SymbolTable symbols;
  int64_t lanes;
  MathApproximator approximator;
  std::map<uint64_t, GlobalOp> globals;  // By offset.
  llvm::StringMap<Kernel> kernelsByCallee;
  llvm::StringSet<> names;
  std::string helpers, kernels;
};

}  // namespace

std::string emitFunctions(ModuleOp module, int64_t lanes) {
  return ProgramWriter(module, lanes).emitAll();
}

std::string getProgramName(func::FuncOp program) {
  return sanitizeIdentifier("program_" + program.getName().str());
}

}  // namespace onnxc::cpp
