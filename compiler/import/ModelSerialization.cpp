// Reads a model from disk into one self-contained message, and serializes one.
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx/defs/parser.h>
#include <onnx/inliner/inliner.h>

#include "compiler/import/TrainingGraph.h"
#include "llvm/Support/LEB128.h"
#include "llvm/Support/MemoryBuffer.h"
#include "runtime/abi/Abi.h"

namespace onnxc::import {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

/// The text parser recurses without a limit, so this applies the limit of protobuf's parser.
void checkNestingDepth(StringRef text) {
  constexpr int maxDepth = 100;
  int depth = 0;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] == '#')
      index = std::min(text.find('\n', index), text.size() - 1);
    else if (text[index] == '"')
      for (++index; index < text.size() && text[index] != '"';)
        index += text[index] == '\\' ? 2 : 1;
    else
      depth += StringRef("(<{").contains(text[index]) - StringRef(")>}").contains(text[index]) +
               text.substr(index).starts_with("=>");
    require(depth <= maxDepth, "the text is nested more than {} levels deep", maxDepth);
  }
}

proto::ModelProto parseModel(const std::filesystem::path& path) {
  auto buffer = llvm::MemoryBuffer::getFile(path.string());
  require(!buffer.getError(), "cannot read the file: {}", buffer.getError().message());
  StringRef bytes = (*buffer)->getBuffer();
  require(!bytes.starts_with("version https://git-lfs"),
          "the file is a Git LFS pointer, not the model; run `git lfs pull`");

  require(bytes.size() <= INT_MAX,
          "the file has {} bytes, but an ONNX file cannot be over 2 GB; save the model with "
          "external data",
          bytes.size());

  proto::ModelProto model;
  if (path.extension() == ".onnxtxt" || path.extension() == ".onnxtext") {
    checkNestingDepth(bytes);
    try {
      auto status = proto::OnnxParser::Parse(model, bytes.data());
      require(status.IsOK(), "{}", status.ErrorMessage());
    } catch (const std::logic_error& error) {  // The parser does not catch std::stoll's exceptions.
      fail("a number in the text is out of range");
    }
  } else {
    require(model.ParseFromString(std::string_view(bytes)),
            "the file is truncated, or is not an ONNX model");
  }
  require(model.has_graph() && model.graph().output_size() > 0,
          "the file has no graph with outputs, so it is not an ONNX model");
  return model;
}

/// Counts the nodes after inlining, which can grow exponentially with the depth of the calls.
class CallGraph {
 public:
  explicit CallGraph(proto::ModelProto& model) {
    for (proto::FunctionProto& function : *model.mutable_functions())
      functions[{function.domain(), function.name(), function.overload()}] = &function;
  }

  int64_t countNodes(Repeated<proto::NodeProto>& nodes, int depth = 0) {
    int64_t total = 0;
    forEachNode(nodes, [&](proto::NodeProto& node) {
      auto callee = functions.find({node.domain(), node.op_type(), node.overload()});
      total += callee == functions.end() ? 1 : countNodes(*callee->second, depth + 1);
      require(total <= maxNodeCount, "the model's functions expand to more than {} nodes",
              maxNodeCount);
    });
    return total;
  }

 private:
  int64_t countNodes(proto::FunctionProto& function, int depth) {
    auto [entry, isNew] = sizes.try_emplace(&function, -1);
    require(isNew || entry->second >= 0, "the function \"{}\" calls itself", function.name());
    require(depth < maxDepth, "the function \"{}\" is nested more than {} calls deep",
            function.name(), maxDepth);
    if (isNew) entry->second = countNodes(*function.mutable_node(), depth);
    return entry->second;
  }

  static constexpr int64_t maxNodeCount = 1'000'000;
  static constexpr int maxDepth = 100;
  std::map<std::array<std::string, 3>, proto::FunctionProto*> functions;
  std::map<proto::FunctionProto*, int64_t> sizes;
};

void inlineFunctions(proto::ModelProto& model) {
  if (model.functions().empty()) return;
  CallGraph(model).countNodes(*model.mutable_graph()->mutable_node());
  try {
    proto::inliner::InlineLocalFunctions(model);
  } catch (const std::exception& error) {
    fail("cannot inline the model's functions: {}", error.what());
  }
}

bool tryLoadTensor(proto::TensorProto& tensor, DataFiles& files, Location loc) {
  return succeeded(onnx::runWithDiagnostics(loc, [&] { loadRawData(tensor, files); }));
}

void loadInitializers(proto::GraphProto& graph, DataFiles& files, MLIRContext& context,
                      Names& invalidNames) {
  require(graph.sparse_initializer().empty(),
          "sparse initializers are not supported; convert them to dense tensors");
  eraseIf(*graph.mutable_initializer(), [&](proto::TensorProto& tensor) {
    auto label = StringAttr::get(&context, "initializer \"" + tensor.name() + "\"");
    bool isInvalid = !tryLoadTensor(tensor, files, NameLoc::get(label));
    if (isInvalid) invalidNames.insert(tensor.name());
    return isInvalid;
  });
}

/// Calls `visit` with the stream inside each field `number`, and skips all others.
void forEachField(CodedInputStream& stream, int number, function_ref<void()> visit) {
  while (uint32_t tag = stream.ReadTag()) {
    // Protobuf keeps a field of another wire type as an unknown one, whatever its number.
    if (tag != WireFormatLite::MakeTag(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED)) {
      std::ignore = WireFormatLite::SkipField(&stream, tag);
      continue;
    }
    CodedInputStream::Limit outer = stream.ReadLengthAndPushLimit();
    visit();
    std::ignore = stream.Skip(stream.BytesUntilLimit());
    stream.PopLimit(outer);
  }
}

}  // namespace

proto::ModelProto readModel(const std::filesystem::path& path, DataFiles& files,
                            MLIRContext& context, Names& invalidNames) {
  proto::ModelProto model = parseModel(path);
  mergeTrainingGraph(model);
  inlineFunctions(model);
  loadInitializers(*model.mutable_graph(), files, context, invalidNames);
  forEachNode(*model.mutable_graph()->mutable_node(), [&](proto::NodeProto& node) {
    for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) loadInitializers(*attribute.mutable_g(), files, context, invalidNames);
      if (attribute.has_t() &&
          !tryLoadTensor(*attribute.mutable_t(), files, getNodeLocation(node, context)))
        invalidNames.insert(node.output().begin(), node.output().end());
    }
  });
  return model;
}

std::string writeModel(proto::ModelProto model, bool hasExternalData,
                       std::map<std::string, int64_t>& offsets) {
  splitTrainingGraph(model);
  std::vector<ExternalTensor> external;
  if (hasExternalData || model.ByteSizeLong() > maxOnnxFileBytes)
    external = externalizeTensors(*model.mutable_graph());
  require(model.ByteSizeLong() <= maxOnnxFileBytes,
          "the model's nodes and subgraphs exceed the 2 GB limit of an ONNX file");
  std::string file = model.SerializeAsString();
  CodedInputStream stream(reinterpret_cast<const uint8_t*>(file.data()),
                          static_cast<int>(file.size()));
  auto tensor = model.graph().initializer().begin();
  forEachField(stream, proto::ModelProto::kGraphFieldNumber, [&] {
    forEachField(stream, proto::GraphProto::kInitializerFieldNumber, [&] {
      forEachField(stream, proto::TensorProto::kRawDataFieldNumber,
                   [&] { offsets[tensor->name()] = stream.CurrentPosition(); });
      ++tensor;
    });
  });
  if (external.empty()) return file;

  int64_t size = external.back().offset + std::ssize(external.back().bytes);
  llvm::raw_string_ostream header(file);
  llvm::encodeULEB128(abi::externalDataField << 3 | WireFormatLite::WIRETYPE_LENGTH_DELIMITED,
                      header);
  llvm::encodeULEB128(size, header);
  int64_t start = std::ssize(file);
  file.reserve(start + size);
  for (auto& [name, offset, bytes] : external) {
    file.resize(offsets[name] = start + offset);
    file += std::string(std::move(bytes));  // Frees each as it goes, so the model is held once.
  }
  return file;
}

}  // namespace onnxc::import
