// The back end for CPUs.
#pragma once

#include "codegen/Backend.h"
#include "codegen/cpu/CpuTarget.h"

namespace onnxc::cpu {

class CpuBackend : public Backend {
 public:
  /// With `emitsSource`, the lowered loops are for `--emit cpp` and use no intrinsics.
  CpuBackend(Target target, Precision precision, bool emitsSource = false);

  TargetInfo getTargetInfo() const override;
  void addPlanningPasses(OpPassManager& passes) const override;
  void addLoweringPasses(OpPassManager& passes) const override;
  llvm::Expected<Objects> emitObjects(ModuleOp module, StringRef modelFile,
                                      CodeFormat format) const override;

 private:
  Target target;
  bool usesBf16, emitsSource;
};

}  // namespace onnxc::cpu
