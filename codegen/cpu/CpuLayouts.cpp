// `cpu-assign-layouts`: blocks matmul operands into panels, pads rows against cache conflicts, and
// copies an operand that another nest has already given an unsuitable layout.
#include <map>

#include "codegen/cpu/CpuCostModel.h"
#include "codegen/cpu/CpuPasses.h"
#include "compiler/fusion/AssignLayouts.h"
#include "dialects/kernel/Limit.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {

#define GEN_PASS_DEF_CPUASSIGNLAYOUTS
#include "codegen/cpu/CpuPasses.h.inc"

namespace {

/// From this depth, an operand that takes a cache line for each k evicts its own lines from L1.
constexpr int64_t minRepackedDepth = 512;

bool isGlobal(Value buffer) { return buffer.getDefiningOp<BufferOp>().getGlobal().has_value(); }

bool canRepack(const Access& access) {
  auto load = dyn_cast<LoadOp>(access.op);
  return load && !load.getSpeculative() && load.getSymbols().empty();
}

class CpuLayoutAssigner : public LayoutAssigner {
 public:
  CpuLayoutAssigner(ModuleOp module, int64_t lanes, int64_t panelWidth, bool usesBf16)
      : LayoutAssigner(module, lanes), panelWidth(panelWidth), usesBf16(usesBf16) {}

 private:
  void assignProgram(func::FuncOp program) override {
    copies.clear();
    for (BufferOp buffer : program.getOps<BufferOp>()) {
      if (!isTiedEmbedding(buffer)) continue;
      BufferLayout layout = BufferLayout::getPanels(buffer.getType().getShape(), panelWidth);
      layout.padRows(cacheLineElements, {false, true}, /*avoidsConflicts=*/true);
      proposeLayout(buffer, layout);
    }
    for (NestOp nest : to_vector(program.getOps<NestOp>())) {
      assignWithRepacking(nest);
      for (StoreOp store : nest.getOps<StoreOp>()) copies.erase(store.getBuffer());
    }
  }

  void padLayout(BufferLayout& layout, const Access& access) const override {
    SmallVector<bool> isSliced(access.buffer.getType().getRank());
    for (Operation* user : access.buffer.getUsers())
      for (auto [axis, index] : enumerate(getIndices(user)))
        isSliced[axis] |= index.getTerms().empty();
    layout.padRows(
        usesBf16 && !isGlobal(access.buffer) ? cacheLineBf16Elements : cacheLineElements, isSliced,
        /*avoidsConflicts=*/!isGlobal(access.buffer) || layout.getSize() >= minLargeWeightElements);
  }

  /// A large table that is also a matmul's operand. The lookup comes first, but is cheap in any
  /// layout.
  bool isTiedEmbedding(BufferOp buffer) const {
    MemRefType type = buffer.getType();
    if (!buffer.getGlobal() || type.getRank() != 2 ||
        type.getNumElements() < minLargeWeightElements || type.getDimSize(1) % panelWidth != 0)
      return false;
    bool isGathered = false, isOperand = false;
    for (Operation* user : buffer->getUsers()) {
      auto load = dyn_cast<LoadOp>(user);
      if (!load) continue;
      isGathered |= !load.getSymbols().empty();
      NestInfo info(load->getParentOfType<NestOp>());
      isOperand |= is_contained(info.matmulOperands, info.findAccess(user));
    }
    return isGathered && isOperand;
  }

  void assignWithRepacking(NestOp nest) {
    splitForLayouts(nest);
    NestInfo info(nest);
    VectorChoice choice = chooseLoop(
        info, [&](const Access& access, int64_t) { return estimateRepackCycles(info, access); });
    if (!choice.loop) return;
    auto loads = map_to_vector(choice.repacked, [](const Access* access) { return access->op; });
    if (const Access* operand = findStridedColumnOperand(info, *choice.loop))
      loads.push_back(operand->op);
    int64_t vectorLoop = splitIntoPanels(info, *choice.loop, loads);

    NestInfo split(nest);
    SmallVector<int64_t> order = orderLoops(split, vectorLoop);
    SmallVector<NestOp> packs;
    for (Operation* load : loads) packs.push_back(repackOperand(cast<LoadOp>(load), vectorLoop));
    if (split.serial && !split.isSerial(vectorLoop)) {
      int64_t depthLoop = order.end()[-2];
      if (const Access* operand = findStridedRowOperand(split, vectorLoop, depthLoop))
        packs.push_back(repackOperand(cast<LoadOp>(operand->op), depthLoop));
    }
    assignBuffers(nest, order);
    for (NestOp pack : packs)
      if (pack) assignNest(pack);
  }

  static std::optional<double> estimateRepackCycles(const NestInfo& info, const Access& access) {
    constexpr double cyclesPerElement = 0.6, launchCycles = 1000;
    if (!canRepack(access)) return std::nullopt;
    // The steps of a recurrence share one copy. An unshared weight has about four uses.
    constexpr unsigned maxUseCount = 1024;  // Counting further would be quadratic in the steps.
    unsigned useCount =
        access.buffer.hasNUsesOrMore(maxUseCount) ? maxUseCount : access.buffer.getNumUses();
    double sharerCount = isGlobal(access.buffer) ? std::max(1.0, useCount / 4.0) : 1;
    return (cyclesPerElement * static_cast<double>(info.countPoints(access.loops)) + launchCycles) /
           sharerCount;
  }

  /// A matmul reads one panel of columns at a time, so the vector loop is split if that operand's
  /// layout is still free. Returns the vector loop's new index.
  int64_t splitIntoPanels(const NestInfo& info, int64_t loop, ArrayRef<Operation*> repacked) {
    auto hasFreeLayout = [&](const Access* operand) {
      return (operand->loops & getLoopBit(loop)) &&
             (!findLayout(operand->buffer) || is_contained(repacked, operand->op));
    };
    if (info.isSerial(loop) || none_of(info.matmulOperands, hasFreeLayout)) return loop;
    int64_t width = panelWidth;
    while (width > lanes && info.extents[loop] % width != 0) width /= 2;
    if (width == lanes || width == info.extents[loop]) return loop;
    splitLoop(info.nest, loop, width);
    return loop + 1;
  }

  /// The B operand of a tall matmul whose rows are a kilobyte or more apart, as an embedding
  /// table's are. In panels they are adjacent.
  const Access* findStridedColumnOperand(const NestInfo& info, int64_t vectorLoop) {
    constexpr int64_t minStride = 256, minReuse = 256;
    if (info.isSerial(vectorLoop) || info.countPoints(info.serial) < minRepackedDepth ||
        info.extents[vectorLoop] % panelWidth != 0)
      return nullptr;
    for (const Access* operand : info.matmulOperands) {
      auto isStrided = [&](int64_t loop) {
        return !info.isSerial(loop) || getStride(*operand, loop) >= minStride;
      };
      if (canRepack(*operand) && getStride(*operand, vectorLoop) == 1 &&
          info.countPoints(info.parallel & ~operand->loops) >= minReuse &&
          all_of(seq(info.getNumLoops()), isStrided))
        return operand;
    }
    return nullptr;
  }

  /// The A operand of a deep, wide matmul that takes a new cache line for each k, as the input of a
  /// weight gradient does. Transposed, it takes one for every sixteen.
  const Access* findStridedRowOperand(const NestInfo& info, int64_t vectorLoop, int64_t depthLoop) {
    constexpr int64_t twoLines = 2 * cacheLineElements, minReuse = 128;
    if (info.countPoints(info.serial) < minRepackedDepth || info.extents[depthLoop] < twoLines)
      return nullptr;
    for (const Access* operand : info.matmulOperands)
      if (!(operand->loops & getLoopBit(vectorLoop)) && canRepack(*operand) &&
          getStride(*operand, depthLoop) >= twoLines &&
          info.countPoints(info.parallel & ~operand->loops) >= minReuse &&
          info.countPoints(operand->loops) <= operand->buffer.getType().getNumElements())
        return operand;
    return nullptr;
  }

  /// Redirects `load` to a buffer with one axis for each of its loops. Returns the nest that fills
  /// that buffer, or null if an earlier nest already does.
  NestOp repackOperand(LoadOp load, int64_t innermost) {
    auto nest = cast<NestOp>(load->getParentOp());
    SmallVector<int64_t> extents = nest.getExtents(), shape;
    Indices source = getIndices(load), packed, renumbered(extents.size());
    LoopSet loops = 0;
    for (const Index& index : source) loops |= index.getLoops();
    for (auto [loop, index] : enumerate(makeLoopIndices(extents))) {
      if (!(loops & index.getLoops())) continue;
      renumbered[loop] = Index::makeLoop(std::ssize(shape), extents[loop]);
      shape.push_back(extents[loop]);
      packed.push_back(index);
    }
    for (Index& index : source)
      index = index.substitute([&](const Index::Atom& atom) { return renumbered[atom.number]; });

    Limits limits;
    for (BoundOp bound : nest.getOps<BoundOp>())
      if (Limit limit = Limit::fromBound(bound); !(limit.getLoops() & ~loops))
        limits.push_back(limit.substitute(renumbered));

    NestOp pack;
    Value& copy = copies[load.getBuffer()][{source, shape, renumbered[innermost], limits}];
    if (!copy) {
      OpBuilder builder(nest);
      Location location =
          builder.getFusedLoc({nest.getLoc(), NameLoc::get(builder.getStringAttr("transpose"))});
      copy = builder.create<BufferOp>(location, MemRefType::get(shape, load.getType()), nullptr,
                                      nullptr);
      pack = createNest(builder, location, shape);
      builder.setInsertionPointToEnd(pack.getBody());
      Operation* element = builder.clone(*load);
      setIndices(element, source);
      builder.create<StoreOp>(location, copy, element->getResult(0),
                              toAffineMap(makeLoopIndices(shape), builder.getContext()),
                              ValueRange{}, nullptr);
      for (const Limit& limit : limits) limit.addBound(pack);
    }
    load.getBufferMutable().set(copy);
    setIndices(load, packed);
    return pack;
  }

  int64_t panelWidth;
  bool usesBf16;
  DenseMap<Value, std::map<std::tuple<Indices, SmallVector<int64_t>, Index, Limits>, Value>> copies;
};

struct AssignLayoutsPass : impl::CpuAssignLayoutsBase<AssignLayoutsPass> {
  using Base::Base;

  void runOnOperation() override {
    CpuLayoutAssigner(getOperation(), lanes, panelWidth, usesBf16).run();
  }
};

}  // namespace
}  // namespace onnxc::cpu
