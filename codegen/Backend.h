// A back end owns the pipeline from `layer` programs to object code, and its cost model.
#pragma once

#include "codegen/TargetInfo.h"

#include "dialects/Support.h"

namespace onnxc {

/// What matmuls and convolutions round their operands to. Sums are always fp32.
enum class Precision : uint8_t { Fp32, Tf32, Bf16 };

enum class CodeFormat : uint8_t { Object, LlvmIr, Ptx };

class Backend {
 public:
  using Objects = std::vector<SmallString<0>>;

  virtual ~Backend() = default;

  virtual TargetInfo getTargetInfo() const = 0;
  /// From `layer` programs to loop nests whose buffers have offsets in the arena.
  virtual void addPlanningPasses(OpPassManager& passes) const = 0;
  /// From there to kernel functions and tables of launches.
  virtual void addLoweringPasses(OpPassManager& passes) const = 0;
  /// Consumes the lowered module. One of the objects defines `onnxc_model`, which refers to
  /// `modelFile`. A text format gives a single entry.
  virtual llvm::Expected<Objects> emitObjects(ModuleOp module, StringRef modelFile,
                                              CodeFormat format) const = 0;

  void addPasses(OpPassManager& passes) const {
    addPlanningPasses(passes);
    addLoweringPasses(passes);
  }
};

}  // namespace onnxc
