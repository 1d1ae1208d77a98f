// Chooses each nest's vector loop, and makes that loop contiguous in the nest's unassigned buffers.
#include "compiler/fusion/AssignLayouts.h"

#include "dialects/layer/Module.h"

using namespace onnxc::kernel;

namespace onnxc {

LayoutAssigner::LayoutAssigner(ModuleOp module, int64_t lanes) : lanes(lanes), module(module) {
  for (auto global : module.getOps<GlobalOp>()) {
    auto like = global.getInfo().getLike();
    StringAttr name = global.getSymNameAttr();
    layoutOwners[name] = like ? like.getAttr() : name;
    using enum layer::Role;
    if (is_contained({Input, Target, Output}, global.getInfo().getRole()))
      getOrAssignRowMajor(name.getAsOpaquePointer(), global.getType());
  }
  module.walk([&](CallOp call) {
    for (Value buffer : call.getBuffers())
      getOrAssignRowMajor(getKey(buffer), cast<MemRefType>(buffer.getType()));
  });
}

void LayoutAssigner::run() {
  // The training step matters most, so it chooses first.
  auto programs = to_vector(module.getOps<func::FuncOp>());
  std::ranges::stable_partition(programs, [](func::FuncOp program) {
    return layer::hasProgramKind(program, layer::ProgramKind::Step);
  });
  for (func::FuncOp program : programs) assignProgram(program);
  flattenBuffers();
}

void LayoutAssigner::assignProgram(func::FuncOp program) {
  for (NestOp nest : program.getOps<NestOp>()) assignNest(nest);
}

void LayoutAssigner::assignNest(NestOp nest) {
  splitForLayouts(nest);
  NestInfo info(nest);
  if (std::optional<int64_t> loop = chooseLoop(info).loop)
    assignBuffers(nest, orderLoops(info, *loop));
}

void LayoutAssigner::splitForLayouts(NestOp nest) {
  splitAtDivisions(nest, [&](Operation* op) {
    const BufferLayout* layout = isa<IndexOp>(op) ? nullptr : findLayout(op->getOperand(0));
    return layout ? Indices{layout->flattenIndices(getIndices(op))} : getIndices(op);
  });
}

VectorChoice LayoutAssigner::chooseLoop(
    const NestInfo& info, decltype(MemoryModel::estimateRepackCycles) estimateRepackCycles) {
  // A fill is equally fast in any layout, so it leaves the choice to later nests.
  auto isVaryingLoad = [](const Access& access) { return !access.isStore() && access.loops; };
  if (none_of(info.accesses, isVaryingLoad)) return {};
  if (!info.contractions.empty()) return {llvm::popcount(info.parallel) - 1};

  const Access* result = find_if(info.accesses, [&](const Access& access) {
    return access.isStore() && !cast<StoreOp>(access.op).getCondition() &&
           !findLayout(access.buffer);
  });
  bool decidesResultLayout = result != info.accesses.end();
  std::optional<size_t> innerAxis;
  if (decidesResultLayout && !info.matmulOperands.empty())
    innerAxis = findPreferredInnerAxis(*result);
  auto isContiguous = [&](const Access& access, int64_t loop) {
    if (findLayout(access.buffer)) return getStride(access, loop) == 1;
    if (innerAxis && &access == result && access.indices[*innerAxis].getStride(loop) != 1)
      return false;
    return !(access.indirectLoops & getLoopBit(loop)) && BufferLayout::fromAccess(access, {loop})
                                                                 .flattenIndices(access.indices)
                                                                 .getStride(loop) == 1;
  };
  return chooseVectorLoop(info, lanes,
                          {isContiguous, estimateRepackCycles, decidesResultLayout && !innerAxis});
}

/// The axis along which the result's first reader stores contiguously, as a weight update does.
std::optional<size_t> LayoutAssigner::findPreferredInnerAxis(const Access& result) {
  auto users = result.buffer.getUsers();
  auto load = find_if(users, llvm::IsaPred<LoadOp>);
  if (load == users.end()) return std::nullopt;
  auto reader = cast<NestOp>(load->getParentOp());
  splitForLayouts(reader);
  NestInfo info(reader);
  if (!info.matmulOperands.empty()) return std::nullopt;
  for (const Access& store : info.accesses)
    for (int64_t loop : seq(store.isStore() ? info.getNumLoops() : 0))
      if (getStride(store, loop) == 1)
        for (auto [axis, index] : enumerate(getIndices(*load)))
          if (index.getStride(loop) == 1) return axis;
  return std::nullopt;
}

SmallVector<int64_t> LayoutAssigner::orderLoops(const NestInfo& info, int64_t innermost) {
  auto order = to_vector(seq(info.getNumLoops()));
  for (const Access* operand : info.matmulOperands)
    if (findLayout(operand->buffer))
      std::ranges::stable_sort(
          drop_begin(order, llvm::popcount(info.parallel)), std::greater(),
          [&](int64_t loop) { return std::abs(getStride(*operand, loop).value_or(0)); });
  std::ranges::stable_partition(order, [&](int64_t loop) { return loop != innermost; });
  return order;
}

void LayoutAssigner::assignBuffers(NestOp nest, ArrayRef<int64_t> order) {
  for (const Access& access : NestInfo(nest).accesses) {
    if (findLayout(access.buffer) || !access.loops) continue;
    BufferLayout layout = BufferLayout::fromAccess(access, order);
    padLayout(layout, access);
    proposeLayout(access.buffer, layout);
  }
}

void LayoutAssigner::flattenBuffers() {
  auto getFlatType = [&](const void* key, MemRefType type) {
    return MemRefType::get(getOrAssignRowMajor(key, type).getSize(), type.getElementType());
  };
  module.walk([&](NestOp nest) {
    for (const Access& access : NestInfo(nest).accesses)
      setIndices(access.op, getOrAssignRowMajor(getKey(access.buffer), access.buffer.getType())
                                .flattenIndices(access.indices));
    splitAtDivisions(nest, getIndices);
    mergeLoops(nest);
  });
  module.walk([&](BufferOp buffer) {
    if (buffer->use_empty()) return buffer.erase();
    buffer.getResult().setType(getFlatType(getKey(buffer), buffer.getType()));
  });
  for (auto global : module.getOps<GlobalOp>()) {
    const void* key = layoutOwners[global.getSymNameAttr()].getAsOpaquePointer();
    global.setLayout(getOrAssignRowMajor(key, global.getType()).getSizesAndStrides());
    global.setType(getFlatType(key, global.getType()));
  }
}

const void* LayoutAssigner::getKey(Value buffer) {
  auto global = buffer.getDefiningOp<BufferOp>().getGlobalAttr();
  return global ? layoutOwners[global.getAttr()].getAsOpaquePointer() : buffer.getAsOpaquePointer();
}

const BufferLayout* LayoutAssigner::findLayout(Value buffer) {
  auto found = layouts.find(getKey(buffer));
  return found == layouts.end() ? nullptr : &found->second;
}

void LayoutAssigner::proposeLayout(Value buffer, BufferLayout layout) {
  layouts.try_emplace(getKey(buffer), std::move(layout));
}

const BufferLayout& LayoutAssigner::getOrAssignRowMajor(const void* key, MemRefType type) {
  return layouts.try_emplace(key, BufferLayout::getRowMajor(type.getShape())).first->second;
}

std::optional<int64_t> LayoutAssigner::getStride(const Access& access, int64_t loop) {
  const BufferLayout* layout = findLayout(access.buffer);
  if (!layout || (access.indirectLoops & getLoopBit(loop))) return std::nullopt;
  return layout->flattenIndices(access.indices).getStride(loop);
}

}  // namespace onnxc
