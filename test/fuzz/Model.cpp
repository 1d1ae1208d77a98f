// Takes a file through the importer and the passes that make its training programs.
#include <sys/mman.h>
#include <unistd.h>

#include "compiler/driver/Pipeline.h"
#include "compiler/import/Import.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassManager.h"

using namespace onnxc;

// MLIR itself is built without the sanitizer, and does not mark the memory that it hands out.
extern "C" const char* __asan_default_options() {
  return "allow_user_poisoning=0:detect_container_overflow=0:detect_leaks=0";
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static int file = memfd_create("model", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) < 0) std::abort();

  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.loadDialect<mlir::func::FuncDialect, layer::LayerDialect, onnx::OnnxDialect>();
  context.getDiagEngine().registerHandler([](mlir::Diagnostic&) {});
  try {
    ImportedModel model = importModel(fmt::format("/proc/self/fd/{}", file), {}, context);
    PipelineOptions options;
    options.generates = true;
    options.loss.loss = {"mse"};
    mlir::PassManager passes(&context);
    addModelPasses(passes, options);
    (void)passes.run(*model.module);
  } catch (const layer::Error&) {
  }
  return 0;
}
