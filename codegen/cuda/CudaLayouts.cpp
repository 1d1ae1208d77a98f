// `cuda-assign-layouts`: a GPU stages matmul operands through shared memory whatever their layout,
// and a launch is expensive, so nothing is repacked or padded.
#include "codegen/cuda/CudaCostModel.h"
#include "codegen/cuda/CudaPasses.h"
#include "compiler/fusion/AssignLayouts.h"

namespace onnxc::cuda {

#define GEN_PASS_DEF_CUDAASSIGNLAYOUTS
#include "codegen/cuda/CudaPasses.h.inc"

namespace {

struct AssignLayoutsPass : impl::CudaAssignLayoutsBase<AssignLayoutsPass> {
  void runOnOperation() override { LayoutAssigner(getOperation(), sectorElements).run(); }
};

}  // namespace
}  // namespace onnxc::cuda
