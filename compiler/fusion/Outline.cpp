// `kernel-outline`: moves each nest into a function, shared by all nests of the same structure, and
// replaces it with a launch.

#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Nest.h"
#include "dialects/kernel/OpCost.h"

using namespace onnxc::kernel;

namespace onnxc {

#define GEN_PASS_DEF_KERNELOUTLINE
#include "compiler/fusion/FusionPasses.h.inc"

namespace {

/// In elements: a GPU's widest access, of 16 bytes, needs that of its start.
int64_t getAlignment(MemRefType type) {
  return std::max<int64_t>(4, 128 / type.getElementTypeBitWidth());
}

/// The names of the ONNX nodes that a nest computes.
std::string getDisplayName(Location location) {
  llvm::SetVector<StringRef> names;
  location->walk([&](Location part) {
    auto name = dyn_cast<NameLoc>(part);
    if (name) names.insert(name.getName());
    return name ? WalkResult::skip() : WalkResult::advance();
  });
  return llvm::join(names, " + ");
}

int64_t countFlops(const NestInfo& info) {
  // Values from a private buffer are computed for every slice, though no index depends on that
  // loop.
  std::optional<uint64_t> sliced = NestOp(info.nest).getSliced();
  LoopSet sliceLoop = sliced ? getLoopBit(static_cast<int64_t>(*sliced)) : 0;
  int64_t flops = 0;
  for (Operation& op : info.getBody()) {
    int64_t points = info.getLoops(&op) ? info.countPoints(info.getLoops(&op) | sliceLoop) : 1;
    if (isa<ContractOp>(op))
      flops +=
          2 * info.countPoints(info.getLoops(op.getOperand(0)) | info.getLoops(op.getOperand(1)));
    else if (isa<ReduceOp>(op))
      flops += info.countPoints(info.contractions.empty() ? info.parallel | info.serial
                                                          : info.getLoops(op.getOperand(0)));
    else if (isa<DotOp>(op))
      flops += 3 * points;
    else if (estimateCycles(&op) > 0 && op.getResult(0).getType().isF32())
      flops += points * (op.getName().getStringRef() == "math.fma" ? 2 : 1);
  }
  return flops;
}

/// The part of a buffer that a nest touches. Passing only that part lets the steps of a
/// recurrence, which differ only in where they start, share a function.
struct AccessedRange {
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
};

class Outliner {
 public:
  explicit Outliner(ModuleOp module) : module(module) {}

  void outline(NestOp nest) {
    NestInfo info(nest);
    llvm::MapVector<Value, AccessedRange> ranges;
    int64_t bytes = 0;
    for (const Access& access : info.accesses) {
      MemRefType type = access.buffer.getType();
      AccessedRange& range = ranges[access.buffer];
      range.begin = std::min(range.begin, std::max<int64_t>(access.indices[0].getMin(), 0));
      range.end =
          std::max(range.end, std::min(access.indices[0].getMax() + 1, type.getNumElements()));
      if (!isPrivateBuffer(access.buffer))
        bytes += info.getFootprint(access, info.extents) * type.getElementTypeBitWidth() / 8;
    }

    SmallVector<Type> types;
    SmallVector<int64_t> offsets;
    for (auto& [buffer, range] : ranges) {
      auto op = buffer.getDefiningOp<BufferOp>();
      int64_t alignment = getAlignment(op.getType());
      range.begin =
          std::min(range.begin, op.getType().getNumElements() - 1) / alignment * alignment;
      types.push_back(op.getType().clone(ArrayRef{std::max<int64_t>(range.end - range.begin, 1)}));
      offsets.push_back(op.getOffsetAttr().getInt() +
                        range.begin * op.getType().getElementTypeBitWidth() / 8);
    }
    for (const Access& access : info.accesses)
      setIndices(access.op, access.indices[0] - ranges[access.buffer].begin);

    OpBuilder builder(module.getContext());
    OwningOpRef function =
        func::FuncOp::create(nest.getLoc(), "kernel", builder.getFunctionType(types, {}));
    builder.setInsertionPointToEnd(function->addEntryBlock());
    IRMapping arguments;
    arguments.map(make_first_range(ranges), function->getArguments());
    cast<NestOp>(builder.clone(*nest, arguments)).setOverlaps(false);
    builder.create<func::ReturnOp>(nest.getLoc());

    builder.setInsertionPoint(nest);
    builder.create<LaunchOp>(nest.getLoc(), getDisplayName(nest.getLoc()),
                             deduplicateFunction(std::move(function)), offsets, /*tasks=*/1,
                             countFlops(info), bytes, nest.getOverlaps(), nullptr, nullptr);
    nest.erase();
  }

  static void outline(CallOp call) {
    auto offsets = map_to_vector(call.getBuffers(), [](Value buffer) {
      return buffer.getDefiningOp<BufferOp>().getOffsetAttr().getInt();
    });
    OpBuilder(call).create<LaunchOp>(call.getLoc(), getDisplayName(call.getLoc()), call.getCallee(),
                                     offsets, /*tasks=*/1, /*flops=*/0, /*bytes=*/0,
                                     /*overlaps=*/false, call.getSignatureAttr(),
                                     call.getOpAttributes());
    call.erase();
  }

 private:
  StringRef deduplicateFunction(OwningOpRef<func::FuncOp> function) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    function->print(stream, OpPrintingFlags().assumeVerified().useLocalScope());
    func::FuncOp& shared = functions[text];
    if (!shared) {
      shared = function.release();
      shared.setName("kernel_" + std::to_string(functions.size()));
      shared.setPrivate();
      module.push_back(shared);
    }
    return shared.getName();
  }

  ModuleOp module;
  llvm::StringMap<func::FuncOp> functions;
};

struct OutlinePass : impl::KernelOutlineBase<OutlinePass> {
  void runOnOperation() override {
    Outliner outliner(getOperation());
    for (auto program : to_vector(getOperation().getOps<func::FuncOp>())) {
      program.walk([&](NestOp nest) { outliner.outline(nest); });
      for (auto call : make_early_inc_range(program.getOps<CallOp>())) Outliner::outline(call);
      for (auto buffer : make_early_inc_range(program.getOps<BufferOp>())) buffer.erase();
    }
  }
};

}  // namespace
}  // namespace onnxc
