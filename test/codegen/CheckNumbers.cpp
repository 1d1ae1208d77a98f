// `check-numbers FILE`: runs a fixture's `@predict` on seeded random inputs, on the CPU and on the
// CUDA emulator in each precision, and compares the results with the float64 evaluator's.
#include <random>

#include "mlir/Parser/Parser.h"

#include "codegen/cpu/CpuBackend.h"
#include "codegen/cuda/CudaBackend.h"
#include "dialects/layer/Evaluator.h"
#include "dialects/layer/Module.h"
#include "test/codegen/Differential.h"

using namespace mlir;
using namespace onnxc;

/// Floats are in [−1, 1). An integer global needs an `initial` value in the fixture.
static void initializeGlobals(ModuleOp module) {
  std::mt19937 random;
  for (auto global : module.getOps<layer::GlobalOp>()) {
    if (global.getInitial()) continue;
    layer::Array array(layer::getShape(global), layer::Element::F32);
    for (layer::Scalar& value : array.values) value.floating = random() % 2048 / 1024.0 - 1;
    global.setInitialAttr(array.toAttribute(module.getContext()));
  }
}

int main(int argc, char** argv) {
  MLIRContext context;
  context.loadDialect<func::FuncDialect, layer::LayerDialect>();
  OwningOpRef<ModuleOp> module = argc == 2 ? parseSourceFile<ModuleOp>(argv[1], &context) : nullptr;
  if (!module) return 2;
  initializeGlobals(*module);

  bool hasMismatch = false;
  auto checkBackend = [&](const char* name, const Backend& backend, Precision precision) {
    std::string mismatch = test::findMismatch(*OwningOpRef<ModuleOp>(module->clone()), backend,
                                              test::getTolerance(precision), /*threadCount=*/2);
    if (!mismatch.empty()) fmt::println(stderr, "{}: {}", name, mismatch);
    hasMismatch |= !mismatch.empty();
  };
  using enum Precision;
  for (auto [name, precision] : {std::pair("CPU, fp32", Fp32), {"CPU, bf16", Bf16}})
    checkBackend(name, cpu::CpuBackend(cantFail(cpu::Target::resolve("native")), precision),
                 precision);
  for (auto [name, precision] :
       {std::pair("CUDA, fp32", Fp32), {"CUDA, tf32", Tf32}, {"CUDA, bf16", Bf16}})
    checkBackend(name, cuda::CudaBackend(cantFail(cuda::Target::resolve("stand-in", precision))),
                 precision);
  return hasMismatch;
}
