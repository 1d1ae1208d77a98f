// Plans a copy of the module for each candidate, since only the planner knows the arena's size.
#include "compiler/driver/MemoryBudget.h"

#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Kernel.h"

namespace onnxc {

void fitMemoryLimit(Compilation& compilation) {
  auto reduceMemory = [&](ModuleOp module, int64_t segmentCount, bool prepacksWeights) {
    compilation.runPasses(module, [&](OpPassManager& passes) {
      passes.addPass(createLayerRematerialize({segmentCount}));
    });
    if (!prepacksWeights) layer::setTypedAttr<layer::NoPrepackAttr>(module);
  };
  auto measureArenaBytes = [&](int64_t segmentCount, bool prepacksWeights) {
    int64_t bytes = 0;
    for (const auto& backend : compilation.backends) {
      OwningOpRef<ModuleOp> copy = compilation.getModule().clone();
      reduceMemory(*copy, segmentCount, prepacksWeights);
      compilation.runPasses(*copy,
                            [&](OpPassManager& passes) { backend->addPlanningPasses(passes); });
      bytes = std::max(bytes, layer::getTypedAttr<kernel::ArenaInfoAttr>(*copy).getBytes());
    }
    return bytes;
  };

  int64_t limit = compilation.options.memoryLimit;
  int64_t minBytes = std::numeric_limits<int64_t>::max();
  // Transposing frozen weights in every step takes less time than recomputing activations.
  for (int64_t segmentCount : {1, 2, 3, 4, 6, 8, 12, 16, 32}) {
    minBytes = std::min(minBytes, measureArenaBytes(segmentCount, false));
    if (minBytes <= limit)
      return reduceMemory(compilation.getModule(), segmentCount,
                          measureArenaBytes(segmentCount, true) <= limit);
  }
  layer::fail(
      "--memory-limit of {} bytes is too low: the minimum is {}KB; raise the limit or reduce "
      "--batch",
      limit, llvm::divideCeil(minBytes, 1000));
}

}  // namespace onnxc
