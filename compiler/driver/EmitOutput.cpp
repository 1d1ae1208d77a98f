// A binary holds a variant of the code for each `--cpu` and each `--ranks`; text holds the first.
#include "compiler/driver/EmitOutput.h"

#include "codegen/cpp/SourceFile.h"
#include "codegen/cpu/CpuTarget.h"
#include "codegen/link/LibraryHeaders.h"
#include "codegen/link/Linker.h"
#include "compiler/driver/Compilation.h"
#include "compiler/driver/InputFiles.h"
#include "compiler/driver/SentencePieceModel.h"

namespace onnxc {
namespace {

using layer::require;

llvm::Error writeText(StringRef path, auto&& text) {
  return llvm::writeToOutput(path.empty() ? "-" : path, [&](llvm::raw_ostream& stream) {
    stream << text << "\n";
    return llvm::Error::success();
  });
}

Backend::Objects compileFirstVariant(Compilation& compilation, CodeFormat format) {
  compilation.advanceTo(Stage::Kernel);
  return throwIfError(compilation.backends[0]->emitObjects(compilation.getModule(),
                                                           compilation.imported.file, format));
}

std::vector<Backend::Objects> compileVariants(Compilation& compilation) {
  compilation.advanceTo(Stage::Layer);
  std::vector<Backend::Objects> variants(1);
  for (const auto& backend : drop_begin(compilation.backends)) {
    OwningOpRef<ModuleOp> copy = compilation.getModule().clone();
    compilation.runPasses(*copy, [&](OpPassManager& passes) { backend->addPasses(passes); });
    variants.push_back(throwIfError(backend->emitObjects(*copy, "", CodeFormat::Object)));
  }
  variants[0] = compileFirstVariant(compilation, CodeFormat::Object);
  if (compilation.options.ranks.size() < 2) return variants;

  // Another rank count means other shapes, so the model is imported again.
  Options remaining = compilation.options;
  remaining.ranks.erase(remaining.ranks.begin());
  Compilation next(remaining, compilation.printedMessages);
  next.imported.file = std::string();
  variants.append_range(compileVariants(next));
  return variants;
}

void checkTokenizer(Compilation& compilation) {
  const Options& options = compilation.options;
  if (!options.hasTokenizerFile() || options.tokenizerIdsMatch || options.import.initSeed) return;
  compilation.advanceTo(Stage::Layer);
  for (layer::GlobalOp global : compilation.getModule().getOps<layer::GlobalOp>())
    if (global.getRole() == layer::Role::Output && global.getType().getRank() > 0)
      return requireMatchingIds(options.tokenizer, global.getType().getShape().back());
}

void emitSource(Compilation& compilation) {
  const Options& options = compilation.options;
  const std::string& file = compilation.imported.file;
  require(!options.isCuda && options.linkedFiles.empty(),
          "--emit cpp takes neither --target cuda nor --link");
  require(!options.import.externalData && file.size() <= maxOnnxFileBytes,
          "--emit cpp saves a model as one file, which must be under 2 GB and cannot use "
          "--external-data");
  compilation.advanceTo(Stage::Kernel);
  ModuleOp module = compilation.getModule();
  int64_t lanes =
      throwIfError(cpu::Target::resolve(options.cpus[0], options.triple)).registers.lanes;
  throwIfError(writeLibrary(module, options.output, [&](const std::string& name) {
    return writeText(options.output, throwIfError(cpp::emitSource(module, file, name, lanes)));
  }));
}

void emitBinary(Compilation& compilation) {
  const Options& options = compilation.options;
  LinkInputs linkable{throwIfError(joinVariants(compileVariants(compilation))),
                      options.linkedFiles};
  linkable.objects.push_back(
      throwIfError(embedModelFile(std::move(compilation.imported.file), linkable.objects[0])));
  if (options.isLibrary())
    return throwIfError(
        writeLibrary(compilation.getModule(), options.output, [&](const std::string& name) {
          return (options.emit == Emit::Static ? linkStatic : linkShared)(linkable, name,
                                                                          options.output);
        }));
  if (compilation.imported.hasTokenizer) {
    require(!llvm::Triple(options.triple).isAArch64(),
            "a trainer for AArch64 has no SentencePiece; omit --tokenizer and train on token ids");
    linkable.files.push_back(getRuntimePath("host/libonnxc_sentencepiece.so"));
  }
  throwIfError(linkExecutable(linkable, options.output));
}

}  // namespace

void emitOutput(const Options& options) {
  Compilation compilation(options);
  std::vector<std::string> inputs = listInputFiles(options, compilation.imported.dataFiles);
  checkOutputPaths(options, inputs);
  checkTokenizer(compilation);
  if (!options.depfile.empty())
    throwIfError(writeText(options.depfile, formatMakeRule(options.output, inputs)));
  if (options.isBinary()) return emitBinary(compilation);
  if (options.emit == Emit::Cpp) return emitSource(compilation);
  if (options.emit == Emit::Mlir) {
    compilation.advanceTo(options.stage);
    return throwIfError(writeText(options.output, *compilation.getModule()));
  }
  CodeFormat format = options.emit == Emit::Ptx ? CodeFormat::Ptx : CodeFormat::LlvmIr;
  throwIfError(writeText(options.output, compileFirstVariant(compilation, format).front()));
}

}  // namespace onnxc
