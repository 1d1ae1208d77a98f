// Runs the steps of importing in order.
#include "compiler/import/ExportModes.h"
#include "compiler/import/RoleAssignment.h"
#include "compiler/import/TrainingGraph.h"
#include "dialects/layer/Module.h"
#include "runtime/abi/Abi.h"

namespace onnxc {

using namespace import;

/// Small constants and integers stay in the IR, where they fold and can determine shapes. So do
/// causal masks and their sources, so that attention can skip the masked blocks.
static bool needsGlobal(const RoleAssignment& assignment, const proto::TensorProto& tensor) {
  constexpr int64_t maxInlineElements = 1024;
  int64_t size = getElementCount(tensor);
  if (size == 0 || assignment.role != Role::Constant || assignment.isLoadable) return size > 0;
  return isFloat(tensor) && size > maxInlineElements && !isUniform(tensor) &&
         !isTriangularMask(tensor);
}

static void declareWeight(ModuleOp module, const proto::TensorProto& tensor,
                          const RoleAssignment& assignment, int64_t loraRank) {
  Builder builder(module);
  bool isConstant = assignment.role == Role::Constant;
  auto global = layer::declareGlobal(
      module, "weight." + tensor.name(), tensor.name(), isConstant ? Role::Frozen : assignment.role,
      getShape(tensor), onnx::getTypeInfo(onnx::toDataType(tensor.data_type())).element);
  global.setDeclaredType(tensor.data_type());
  global.setIsOptional(isConstant);
  if (assignment.isAdapted) global.setLoraRank(loraRank);
  auto aliases = llvm::to_vector_of<StringRef>(assignment.aliases);
  llvm::erase(aliases, tensor.name());
  if (!aliases.empty()) global.setAliasesAttr(builder.getStrArrayAttr(aliases));
  auto entries = map_to_vector(assignment.stateEntries, [&](const StateEntry& entry) {
    return builder.getAttr<layer::StateEntryAttr>(
        builder.getStringAttr(entry.name), builder.getDenseI64ArrayAttr(entry.shape),
        builder.getDenseI64ArrayAttr(entry.offsets), builder.getDenseI64ArrayAttr(entry.layout));
  });
  if (!entries.empty())
    global.setStateEntriesAttr(builder.getAttr<layer::StateEntriesAttr>(entries));
}

ImportedModel importModel(const std::filesystem::path& path, const ImportOptions& options,
                          MLIRContext& context) {
  Names invalidNames;
  DataFiles files(path);
  proto::ModelProto model = readModel(path, files, context, invalidNames);
  importPreprocessing(model, options);
  Annotations annotations;
  Roles roles;
  if (options.trains) {
    annotateTrainingGraph(model, annotations);
    bool hasTrainingGraph = !annotations.trainingOutputs.empty();
    if (!hasTrainingGraph) canonicalizeDropout(model);
    setInferenceMode(model, hasTrainingGraph);
    model.set_ir_version(std::max<int64_t>(model.ir_version(), 4));  // Initializers need no inputs.
    roles = assignRoles(model, annotations, options, context);
  }
  annotateGradients(model, options.stopGradient, annotations, context);

  ImportedModel imported{ModuleOp::create(UnknownLoc::get(&context))};
  for (const auto& [file, bytes] : files.bytesRead) imported.dataFiles.push_back(file);
  if (!options.tokenizer.empty())
    setMetadata(*model.mutable_metadata_props(), abi::tokenizerKey, llvm::toHex(options.tokenizer));
  imported.hasTokenizer = !is_contained({"", abi::byteTokenizer},
                                        getMetadata(model.metadata_props(), abi::tokenizerKey));
  Names seen;
  for (const proto::TensorProto& tensor : model.graph().initializer()) {
    require(!tensor.name().empty() && seen.insert(tensor.name()).second,
            "more than one initializer is named \"{}\"", tensor.name());
    const RoleAssignment& assignment = roles[tensor.name()];
    imported.weights.push_back({tensor.name(), assignment.role,
                                options.trains ? assignment.reason : "compiled for inference",
                                getShape(tensor), onnx::toDataType(tensor.data_type()),
                                assignment.isAdapted});
    if (!options.inlinesWeights && needsGlobal(assignment, tensor))
      declareWeight(*imported.module, tensor, assignment, options.loraRank);
  }
  translateGraph(model, invalidNames, annotations, *imported.module);
  if (!options.keeps16Bits && invalidNames.empty() && trains16BitWeights(imported.weights)) {
    widenToFloat32(*model.mutable_graph());
    Graph graph(*model.mutable_graph());
    for (layer::GlobalOp global : imported.module->getOps<layer::GlobalOp>())
      global.setDeclaredType(
          graph.findInitializer(layer::getDisplayName(global).str())->data_type());
  }
  std::map<std::string, int64_t> offsets;
  imported.file = writeModel(std::move(model), options.externalData, offsets);
  for (layer::GlobalOp global : imported.module->getOps<layer::GlobalOp>())
    global.setFileOffsets(IntArrayRef(offsets.at(layer::getDisplayName(global).str())));
  return imported;
}

}  // namespace onnxc
