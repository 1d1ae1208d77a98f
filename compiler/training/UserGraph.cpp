// Lowers a user's graph with the passes of the model, and copies the result into a program.
#include "compiler/training/UserGraph.h"

#include "compiler/Passes.h"
#include "compiler/training/GlobalTable.h"

namespace onnxc::layer {

UserGraph::UserGraph(ModuleOp module, StringRef symbol, StringRef file) : file(file) {
  auto nested = module.lookupSymbol<ModuleOp>(symbol);
  require(nested != nullptr, "the module has no @{} for {}", symbol.str(), file.str());
  nested->remove();
  source = nested;
  if (auto distributed = getTypedAttr<DistributedAttr>(module))
    setTypedAttr<DistributedAttr>(nested, distributed.getGlobalBatchSize());
}

Block& UserGraph::getBody() { return source->lookupSymbol<func::FuncOp>("graph").front(); }

SmallVector<onnx::InputOp> UserGraph::getInputs() {
  return to_vector(getBody().getOps<onnx::InputOp>());
}

SmallVector<onnx::OutputOp> UserGraph::getOutputs() {
  return to_vector(getBody().getOps<onnx::OutputOp>());
}

OwningOpRef<ModuleOp> UserGraph::lower(int64_t batch, ArrayRef<std::string> dims) {
  PassManager passes(source->getContext());
  passes.addPass(createOnnxToLayer({.trains = false, .batch = batch, .dims = to_vector(dims)}));
  passes.addPass(createLayerCanonicalize());
  if (batch > 0) passes.addPass(createLayerResolveBatch({batch}));
  OwningOpRef<ModuleOp> lowered = source->clone();
  require(succeeded(passes.run(*lowered)), "the preceding errors are in {}", file);
  require(batch == 0 || getBatchSize(*lowered) == batch,
          "{} is tied to batches of {}, not {}; export it with a dynamic first axis", file,
          getBatchSize(*lowered), batch);
  return lowered;
}

std::map<std::string, Tensor> inlineGraph(Builder& builder, ModuleOp lowered,
                                          function_ref<Tensor(GlobalOp)> bindGlobal,
                                          int64_t firstStream) {
  GlobalTable globals(lowered);
  DenseMap<Value, Tensor> copies;
  std::map<std::string, Tensor> outputs;
  for (Operation& op : findProgram(lowered, ProgramKind::Predict).front().without_terminator()) {
    auto operands = map_to_vector(op.getOperands(), [&](Value x) { return copies.at(x); });
    if (isa<WriteOp>(op)) {
      outputs[getDisplayName(globals.getAccessed(&op)).str()] = operands[0];
      continue;
    }
    Value result = op.getResult(0);
    Tensor copy = isa<ReadOp>(op)
                      ? convert(bindGlobal(globals.getAccessed(&op)), getElementType(result))
                      : builder.clone(&op, operands, getShape(result));
    if (auto random = dyn_cast<RandomOp>(op))
      copy.getDefiningOp<RandomOp>().setStream(firstStream + random.getStream());
    copies[result] = copy;
  }
  return outputs;
}

}  // namespace onnxc::layer
