// Gives every buffer the layout that suits the first nest that accesses it, and flattens all
// buffers. A back end derives from this class to pad buffers and to repack operands.
#pragma once

#include "compiler/fusion/BufferLayout.h"
#include "dialects/kernel/VectorLoop.h"

namespace onnxc {

class LayoutAssigner {
 public:
  /// `lanes` is the number of adjacent floats that the target reads best.
  LayoutAssigner(ModuleOp module, int64_t lanes);
  virtual ~LayoutAssigner() = default;
  void run();

 protected:
  virtual void assignProgram(func::FuncOp program);
  virtual void padLayout(BufferLayout& layout, const kernel::Access& access) const {}

  void assignNest(kernel::NestOp nest);
  /// Splits the nest's loops wherever an assigned layout would divide them.
  void splitForLayouts(kernel::NestOp nest);
  kernel::VectorChoice chooseLoop(
      const kernel::NestInfo& info,
      decltype(kernel::MemoryModel::estimateRepackCycles) estimateRepackCycles = nullptr);
  /// The graph's order, except that serial loops follow an operand that already has a layout.
  SmallVector<int64_t> orderLoops(const kernel::NestInfo& info, int64_t innermost);
  /// Lays out the nest's unassigned buffers so that the loops in `order` walk them sequentially.
  void assignBuffers(kernel::NestOp nest, ArrayRef<int64_t> order);

  const BufferLayout* findLayout(Value buffer);
  /// Has no effect on a buffer that already has a layout.
  void proposeLayout(Value buffer, BufferLayout layout);
  /// Absent if the buffer has no layout yet, or if the stride varies.
  std::optional<int64_t> getStride(const kernel::Access& access, int64_t loop);

  const int64_t lanes;

 private:
  const void* getKey(Value buffer);
  const BufferLayout& getOrAssignRowMajor(const void* key, MemRefType type);
  std::optional<size_t> findPreferredInnerAxis(const kernel::Access& result);
  void flattenBuffers();

  ModuleOp module;
  /// For each global, the one whose layout it shares, as optimizer state does its weight's.
  DenseMap<StringAttr, StringAttr> layoutOwners;
  DenseMap<const void*, BufferLayout> layouts;
};

}  // namespace onnxc
