// Assembles a model's functions, its descriptor and the portable runtime into one C++ file.
#include "codegen/cpp/SourceFile.h"

#include <fmt/ranges.h>

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/MemoryBuffer.h"

#include "codegen/DescriptorWriter.h"
#include "codegen/cpp/ProgramWriter.h"
#include "codegen/link/Linker.h"

using namespace fmt::literals;

namespace onnxc::cpp {
namespace {

constexpr size_t maxModelBytes = 256 << 20;  // A C++ compiler needs many times as much memory.

constexpr const char* sourceTemplate =
    R"(// Written by onnxc: the model "{name}" and its training code. It is C++17, and needs no heap.
// In order: vector arithmetic, the model's kernels and programs, its descriptor, and the C API.
// If a program has several models, build all but one with ONNXC_MODEL_ONLY.
#include "{name}.h"

#ifdef __FAST_MATH__
#error "Training must see NaN and infinity, so build this file without -ffast-math."
#endif

// A value that two kernels both compute must be identical, so only `fma` may be contracted.
#if defined(__clang__)
#pragma clang fp contract(off)
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#elif defined(_MSC_VER)
#pragma fp_contract(off)
#endif

{prelude}
namespace onnxc_source {{
namespace {{

{functions}
{arrays}
constexpr size_t instanceBytes = onnxc::runtime::getInstanceBytes({arena}, {saved});
constexpr size_t slotCount = onnxc::runtime::getSlotCount(instanceBytes);
alignas(64) uint8_t slots[slotCount * instanceBytes + 1];
onnxc::runtime::SlotFlag isSlotTaken[slotCount + 1];

constexpr onnxc_descriptor descriptor = {{
    {model},
    instanceBytes, slots, isSlotTaken}};

}}  // namespace
}}  // namespace onnxc_source

#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif
extern "C" const onnxc_descriptor {name}_model = onnxc_source::descriptor;
#ifndef ONNXC_MODEL_ONLY
extern "C" const onnxc_descriptor onnxc_model = onnxc_source::descriptor;

{api}#endif  // ONNXC_MODEL_ONLY
)";

/// Concatenates the runtime's files, replacing each first `#include` of one with its text.
class IncludeExpander {
 public:
  llvm::Error appendFiles(ArrayRef<StringRef> paths, std::string& output) {
    for (StringRef path : paths) {
      if (!includedPaths.insert(path).second) continue;
      std::string installedPath = getRuntimePath("source/" + path.str());
      auto file = llvm::MemoryBuffer::getFile(installedPath);
      if (!file) return llvm::createFileError(installedPath, file.getError());
      for (StringRef line : llvm::split((*file)->getBuffer(), '\n')) {
        if (line.consume_front("#include \"")) {
          if (llvm::Error error = appendFiles(line.split('"').first, output)) return error;
        } else if (line != "#pragma once") {
          (output += line) += '\n';
        }
      }
    }
    return llvm::Error::success();
  }

 private:
  llvm::StringSet<> includedPaths{"runtime/api/onnxc.h"};  // The model's header contains it.
};

/// Each value is the text of an initializer.
class SourceDescriptorWriter : DescriptorWriter<std::string> {
 public:
  using DescriptorWriter::DescriptorWriter;

  std::string writeModel(StringRef modelFile) {
    return describeModel({"onnxc::runtime::sourceVersion",
                          makeList(defineBytes(modelFile), modelFile.size()), makeNull(),
                          makeNull()});
  }

  std::string arrayDefinitions;

 private:
  std::string makeNull() override { return "nullptr"; }
  std::string makeInteger(int64_t value) override { return std::to_string(value); }

  std::string makeEnum(StringRef typeName, int64_t value) override {
    return fmt::format("{}{{{}}}", typeName.str(), value);
  }

  /// Every byte that could have a meaning to a compiler is written in octal.
  std::string makeString(StringAttr text) override {
    if (!text) return makeNull();
    std::string literal;
    for (char c : text.getValue()) {
      bool isPlain = llvm::isPrint(c) && !StringRef("\"\\?").contains(c);
      literal += isPlain ? std::string(1, c) : fmt::format("\\{:03o}", static_cast<uint8_t>(c));
    }
    return '"' + literal + '"';
  }

  std::string makeStruct(ArrayRef<std::string> fields) override {
    return fmt::format("{{{}}}", fmt::join(fields, ", "));
  }

  std::string defineBytes(StringRef bytes) override {
    return defineUniqueArray("uint8_t", llvm::arrayRefFromStringRef(bytes), /*itemsPerLine=*/24);
  }

  std::string defineIntegers(ArrayRef<int64_t> values) override {
    return defineUniqueArray("int64_t", values, /*itemsPerLine=*/12);
  }

  std::string defineArray(ItemType type, ArrayRef<std::string> items) override {
    return defineUniqueArray(type.name, items, /*itemsPerLine=*/1);
  }

  std::string getItemAddress(const std::string& array, ItemType, int64_t index) override {
    return fmt::format("&{}[{}]", array, index);
  }

  std::string describeProgram(func::FuncOp program) override {
    return makeList(fmt::format("&onnxc::runtime::programLaunch<{}>", getProgramName(program)), 1);
  }

  /// Returns the name of a new array, or of an earlier one with the same contents.
  std::string defineUniqueArray(StringRef type, const auto& items, size_t itemsPerLine) {
    std::string text;
    for (auto [index, item] : enumerate(items)) {
      const char* separator = index % itemsPerLine == 0 ? ",\n    " : ", ";
      fmt::format_to(std::back_inserter(text), "{}{}", index == 0 ? "" : separator, item);
    }
    std::string& name = arrayNames[type.str() + text];
    if (name.empty()) {
      name = fmt::format("array{}", arrayNames.size());
      arrayDefinitions += fmt::format("{} const {}[] = {{{}}};\n", type.str(), name, text);
    }
    return name;
  }

  llvm::StringMap<std::string> arrayNames;
};

/// An upper bound on the size of a checkpoint, without its preprocessing.
int64_t getMaxCheckpointBytes(ModuleOp module) {
  constexpr int64_t metadataBytes = 1024, entryBytes = 128, escapeBytes = 6, dimensionBytes = 22;
  int64_t bytes = metadataBytes;
  for (auto global : module.getOps<kernel::GlobalOp>()) {
    layer::TensorInfoAttr info = global.getInfo();
    ShapedType type = info.getType();
    StringRef name = info.getLabel();
    layer::Role role = info.getRole();
    if (role == layer::Role::Runtime
            ? type.getRank() == 0 || name.starts_with(abi::accumulatorPrefix)
            : role >= layer::Role::Parameter && role <= layer::Role::Hyperparameter)
      bytes += entryBytes + escapeBytes * std::ssize(name) + dimensionBytes * type.getRank() +
               type.getNumElements() * (getStorageType(type) == abi::ElementType::I64 ? 8 : 4);
  }
  return bytes;
}

}  // namespace

llvm::Expected<std::string> emitSource(ModuleOp module, StringRef modelFile,
                                       const std::string& name, int64_t lanes) {
  if (modelFile.size() > maxModelBytes)
    return llvm::createStringError(fmt::format(
        "the model has {} MB, but C++ source holds a model of at most 256 MB; use --emit static",
        modelFile.size() >> 20));
  IncludeExpander expander;
  std::string prelude, api;
  if (auto error = expander.appendFiles(
          {"runtime/portable/Vec.h", "runtime/portable/StaticMemory.h"}, prelude))
    return error;
  if (auto error = expander.appendFiles(
          {"runtime/portable/Standalone.cpp", "runtime/portable/CApi.cpp"}, api))
    return error;

  SourceDescriptorWriter writer(module);
  std::string model = writer.writeModel(modelFile);
  constexpr int64_t metadataFieldBytes = 64;
  return fmt::format(
      sourceTemplate, "name"_a = name, "prelude"_a = prelude, "api"_a = api,
      "functions"_a = emitFunctions(module, lanes), "arrays"_a = writer.arrayDefinitions,
      "model"_a = model, "arena"_a = layer::getTypedAttr<kernel::ArenaInfoAttr>(module).getBytes(),
      "saved"_a =
          std::max(getMaxCheckpointBytes(module), std::ssize(modelFile) + metadataFieldBytes));
}

}  // namespace onnxc::cpp
