// Writes a library's C header and its typed C++ header.
#include "codegen/link/LibraryHeaders.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <gnu/lib-names.h>

#include "codegen/Identifiers.h"
#include "codegen/link/Linker.h"
#include "dialects/kernel/Kernel.h"
#include "dialects/layer/Module.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "runtime/abi/Abi.h"

using namespace fmt::literals;

namespace onnxc {
namespace {

constexpr const char* cHeader =
    R"(/* Written by onnxc: the C API, and at the end the model "{name}". */
#pragma once

{api}
#ifdef __cplusplus
extern "C" const onnxc_descriptor {name}_model;
#else
extern const onnxc_descriptor {name}_model;
#endif
)";

constexpr const char* cppHeader =
    R"(// Written by onnxc: the C++ API, and at the end the class for the model "{name}".
#pragma once

#include "{name}.h"

{api}
namespace {name} {{

/// The maximum number of rows in a call.
inline constexpr int64_t batch = {batch};

struct Options {{{fields}
  int64_t threads = 1;  ///< Including the caller's, or ONNXC_ALL_CORES.
  int64_t seed = 0;
  onnxc::Span<std::byte> memory = {{}};  ///< See `onnxc_options`.
}};

/// Spans hold complete rows in row-major order:{shapes}
class Trainer : public onnxc::Instance {{
 public:
  explicit Trainer(const Options& options = {{}})
      : Instance({name}_model,
                 {{options.threads, options.seed, options.memory.data(), options.memory.size()}}) {{{settings}
  }}
{methods}}};

}}  // namespace {name}
)";

struct Argument {
  std::string name, type;
};

class ClassWriter {
 public:
  explicit ClassWriter(ModuleOp module)
      : batch(layer::getBatchSize(module)),
        isExternal(layer::findProgram(module, layer::ProgramKind::Backward) != nullptr) {
    for (kernel::GlobalOp global : module.getOps<kernel::GlobalOp>()) {
      layer::TensorInfoAttr info = global.getInfo();
      std::string name = sanitizeIdentifier(info.getLabel());
      ShapedType type = info.getType();
      switch (abi::Role{llvm::to_underlying(info.getRole())}) {
        case abi::Role::Input:
          inputs.push_back(addArgument("in_" + name, "const ", type));
          if (isExternal && type.getElementType().isF32())
            inputGradients.push_back(addArgument("by_" + name, "", type));
          break;
        case abi::Role::Target:
          name = isExternal ? "by_" + name : name.starts_with("target") ? name : "target_" + name;
          targets.push_back(addArgument(name, "const ", type));
          break;
        case abi::Role::Output: outputs.push_back(addArgument("out_" + name, "", type)); break;
        case abi::Role::Hyperparameter: addOption(name, info.getInitial()); break;
        default: break;
      }
    }
  }

  std::string formatHeader(const std::string& name, std::string_view api, bool trains) const {
    auto formatWithInputs = [&](const char* signature, ArrayRef<Argument> others, const char* call,
                                const char* suffix = ")") {
      return formatMethod(signature, inputs, others, call, suffix);
    };
    std::string methods =
        formatWithInputs("void predict", outputs, "runWithOutputs(onnxc_predict, ");
    if (isExternal) {
      methods += formatWithInputs("void forward", outputs, "runWithOutputs(onnxc_forward, ") +
                 formatMethod("void backward", targets, {}, "runWithOutputs(onnxc_backward, ", ")");
      if (!inputGradients.empty())
        methods += formatMethod("void backward", targets, inputGradients,
                                "runWithOutputs(onnxc_backward, ", ")");
    } else if (trains) {
      methods +=
          formatWithInputs("float step", targets, "return runWithScore(onnxc_step, ", ").loss") +
          formatWithInputs("onnxc::Score evaluate", targets,
                           "return runWithScore(onnxc_evaluate, ") +
          formatWithInputs("float gradients", targets, "return runWithScore(onnxc_gradients, ",
                           ").loss");
    }
    return fmt::format(cppHeader, "name"_a = name, "api"_a = api, "batch"_a = batch,
                       "fields"_a = fields, "shapes"_a = shapes, "settings"_a = setterCalls,
                       "methods"_a = methods);
  }

 private:
  Argument addArgument(std::string name, const std::string& qualifier, ShapedType type) {
    while (!names.insert(name).second) name += '2';
    shapes += fmt::format("\n///   {}: [{}]", name, fmt::join(type.getShape(), ", "));
    Type element = type.getElementType();
    return {name, qualifier + (element.isF32()        ? "float"
                               : element.isInteger(1) ? "bool"
                                                      : "int64_t")};
  }

  void addOption(const std::string& name, DenseElementsAttr initial) {
    fields +=
        fmt::format("\n  float {} = {:#}f;", name, initial ? initial.getSplatValue<float>() : 0.0F);
    setterCalls += fmt::format("\n    set(\"{0}\", options.{0});", name);
  }

  static std::string formatMethod(const char* signature, ArrayRef<Argument> first,
                                  ArrayRef<Argument> others, const char* call, const char* suffix) {
    std::vector<std::string> parameters, buffers;
    for (const Argument& argument : llvm::concat<const Argument>(first, others)) {
      parameters.push_back(fmt::format("onnxc::Span<{}> {}", argument.type, argument.name));
      buffers.push_back(fmt::format("makeBuffer({})", argument.name));
    }
    return fmt::format("\n  {}({}) {{\n    {}{{{}}}{};\n  }}\n", signature,
                       fmt::join(parameters, ", "), call, fmt::join(buffers, ", "), suffix);
  }

  int64_t batch;
  bool isExternal;
  std::vector<Argument> inputs, targets, outputs, inputGradients;
  std::string fields, setterCalls, shapes;
  llvm::StringSet<> names;
};

/// Writes a header that embeds the runtime's `apiFile`.
llvm::Error writeHeader(const Twine& path, StringRef apiFile,
                        function_ref<std::string(std::string_view)> formatContents) {
  auto api = llvm::MemoryBuffer::getFile(getRuntimePath(apiFile));
  if (!api) return llvm::createFileError(getRuntimePath(apiFile), api.getError());
  return llvm::writeToOutput(path.str(), [&](llvm::raw_ostream& stream) {
    stream << formatContents((*api)->getBuffer());
    return llvm::Error::success();
  });
}

/// Whether `namespace NAME` or a header NAME.h would conflict with the language or its library.
bool isReservedName(const std::string& name) {
  constexpr StringLiteral reserved =
      // Keywords.
      "alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t "
      "char16_t char32_t class co_await co_return co_yield compl concept const const_cast "
      "consteval "
      "constexpr constinit continue contract_assert decltype default delete do double dynamic_cast "
      "else enum explicit export extern false float for friend goto if inline int long mutable "
      "namespace new noexcept not not_eq nullptr operator or or_eq private protected public "
      "register reinterpret_cast requires return short signed sizeof static static_assert "
      "static_cast struct switch template this thread_local throw true try typedef typeid typename "
      "typeof union unsigned using virtual void volatile wchar_t while xor xor_eq "
      // Global names and macros that are not symbols of the C library.
      "onnxc std main linux unix assert NULL EOF FILE size_t tm uint ulong ushort timespec timeval "
      // Headers that the standard library includes.
      "ctype endian features limits locale math pthread sched stddef stdint stdio stdlib string "
      "strings unistd wchar";
  static void* const cLibrary = dlopen(LIBM_SO, RTLD_LAZY);  // dlsym also searches its libc.
  return is_contained(llvm::split(reserved, ' '), name) || dlsym(cLibrary, name.c_str());
}

/// Fails if `path` exists and onnxc did not generate it.
llvm::Error requireGenerated(const std::string& path) {
  if (!llvm::sys::fs::is_regular_file(path)) return llvm::Error::success();
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file) return llvm::createFileError(path, file.getError());
  StringRef text = (*file)->getBuffer();
  if (text.empty() || text.split('\n').first.contains("Written by onnxc"))
    return llvm::Error::success();
  return llvm::createStringError(
      "-o would overwrite " + path +
      ", which onnxc did not generate; choose another name or directory");
}

}  // namespace

llvm::Error writeLibrary(ModuleOp module, StringRef output,
                         function_ref<llvm::Error(const std::string& name)> writeCode) {
  auto objectives = layer::getTypedAttr<layer::ObjectivesAttr>(module);
  if (objectives && objectives.getValues().size() > 1)
    return llvm::createStringError("a library needs its loss at compile time; pass --loss");
  StringRef file = llvm::sys::path::filename(output), stem = file.split('.').first;
  bool isSource = is_contained({".cpp", ".cc", ".cxx"}, llvm::sys::path::extension(file));
  if (!file.ends_with(".cpp")) stem.consume_front("lib");
  std::string name = sanitizeIdentifier(stem);
  if (name.empty() || llvm::isDigit(name[0]) || isReservedName(name))
    return llvm::createStringError("the library's name becomes a C++ namespace, which \"" + stem +
                                   "\" cannot be; try -o libmodel" +
                                   llvm::sys::path::extension(file));

  std::string base = output.drop_back(file.size()).str() + name;
  for (const std::string& path : {base + ".h", base + ".hpp", isSource ? output.str() : ""})
    if (auto error = requireGenerated(path)) return error;
  if (auto error = writeCode(name)) return error;
  auto formatCHeader = [&](std::string_view api) {
    return fmt::format(cHeader, "name"_a = name, "api"_a = api);
  };
  auto formatCppHeader = [&](std::string_view api) {
    return ClassWriter(module).formatHeader(name, api,
                                            objectives && !objectives.getValues().empty());
  };
  if (auto error = writeHeader(base + ".h", "onnxc.h", formatCHeader)) return error;
  return writeHeader(base + ".hpp", "onnxc.hpp", formatCppHeader);
}

}  // namespace onnxc
