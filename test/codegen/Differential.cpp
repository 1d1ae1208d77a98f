// Links the generated objects with a JIT, and runs them on the real runtime.
#include "test/codegen/Differential.h"

#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"

#include "dialects/layer/Evaluator.h"
#include "runtime/host/Instance.h"

namespace onnxc::test {

/// Every global's value after the program has run.
static std::map<std::string, layer::Array> evaluateProgram(ModuleOp module) {
  std::map<std::string, layer::Array> before;
  for (auto global : module.getOps<layer::GlobalOp>())
    before.emplace(global.getSymName(), cast<DenseElementsAttr>(*global.getInitial()));
  auto after = before;
  std::map<Operation*, layer::Array> values;
  for (Operation& op : module.lookupSymbol<func::FuncOp>("predict").front().without_terminator()) {
    auto operands = map_to_vector(op.getOperands(), [&](Value v) -> const layer::Array* {
      return &values.at(v.getDefiningOp());
    });
    if (auto read = dyn_cast<layer::ReadOp>(op))
      values.emplace(&op, before.at(read.getGlobal().str()));
    else if (auto write = dyn_cast<layer::WriteOp>(op))
      after.at(write.getGlobal().str()) = *operands[0];
    else
      values.emplace(&op, layer::evaluate(&op, operands));
  }
  return after;
}

std::string findMismatch(ModuleOp module, const Backend& backend, double tolerance,
                         int threadCount) {
  auto reference = evaluateProgram(module);
  PassManager passes(module.getContext());
  backend.addPasses(passes);
  if (failed(passes.run(module))) return "the back end's passes failed";

  auto jit = llvm::cantFail(llvm::orc::LLJITBuilder().create());
  llvm::cantFail(jit->getMainJITDylib().define(llvm::orc::absoluteSymbols(
      {{jit->mangleAndIntern("onnxc_cuda_executor"),
        llvm::orc::ExecutorSymbolDef::fromPtr(&runtime::onnxc_cuda_executor)}})));
  for (StringRef object : llvm::cantFail(backend.emitObjects(module, "", CodeFormat::Object)))
    llvm::cantFail(jit->addObjectFile(llvm::MemoryBuffer::getMemBufferCopy(object)));
  const auto& model = *llvm::cantFail(jit->lookup("onnxc_model")).toPtr<const abi::Model*>();
  runtime::Instance instance(model, {.threads = threadCount, .poison = true});
  instance.executor->runProgram(model.predict);
  instance.finishPrograms();

  for (const abi::Tensor& tensor : model.tensors) {
    if (tensor.elementType != abi::ElementType::F32 || tensor.role == abi::Role::Constant) continue;
    std::vector<double> expected = reference.at(tensor.name).toFloats();
    runtime::Array actual = instance.getTensor(tensor);
    double scale = 1;
    for (double value : expected) scale = std::max(scale, std::abs(value));
    for (int64_t i = 0; i < actual.getElementCount(); ++i)
      if (!(std::abs(actual[i] - expected[i]) <= tolerance * scale))
        return fmt::format("@{}[{}] is {}, expected {}", tensor.name, i, actual[i], expected[i]);
  }
  return "";
}

}  // namespace onnxc::test
