// The files that a compilation reads: outputs must not replace them, and --depfile lists them.
#include "compiler/driver/InputFiles.h"

#include "compiler/training/UserGraph.h"
#include "runtime/formats/FileKind.h"

namespace onnxc {

using layer::require;

std::vector<std::string> listInputFiles(const Options& options,
                                        ArrayRef<std::filesystem::path> dataFiles) {
  std::vector<std::string> files{options.model};
  append_range(files, dataFiles);
  append_range(files, options.linkedFiles);
  llvm::copy_if(options.pipeline.loss.loss, std::back_inserter(files), layer::isGraphFile);
  if (layer::isGraphFile(options.pipeline.update.optimizer))
    files.push_back(options.pipeline.update.optimizer);
  if (options.hasTokenizerFile()) files.push_back(options.tokenizer);
  return files;
}

void checkOutputPaths(const Options& options, ArrayRef<std::string> inputs) {
  using runtime::FileKind;
  for (auto [flag, path] : {std::pair("-o", options.output), {"--depfile", options.depfile}}) {
    for (const std::string& input : inputs)
      require(!runtime::isSameFile(path, input), "{} would overwrite the input {}", flag, input);
    FileKind kind = runtime::identifyFile(path);
    require(kind == FileKind::Other, "{} would overwrite {}, which is {}", flag, path,
            runtime::describeFileKind(kind));
  }
  require(!runtime::isSameFile(options.output, options.depfile), "-o and --depfile both name {}",
          options.output);
}

static std::string escapeForMake(const std::string& path, bool isFirst) {
  // No escape exists for these. An = in the target or the first prerequisite is an assignment.
  size_t index = path.find_first_of(isFirst ? ";\n=" : ";\n");
  require(index == path.npos, "--depfile: a makefile rule cannot name \"{}\" because of its \"{}\"",
          path, path.substr(std::min(index, path.size()), 1));
  std::string escaped;
  for (char letter : path) {
    if (letter == '$') escaped += '$';
    if (letter == ' ' || letter == '#' || letter == ':') escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::string formatMakeRule(const std::string& target, ArrayRef<std::string> prerequisites) {
  std::string rule = escapeForMake(target, true) + ":";
  for (auto [index, path] : enumerate(prerequisites)) rule += " " + escapeForMake(path, index == 0);
  return rule;
}

}  // namespace onnxc
