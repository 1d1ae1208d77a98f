// What a compilation is asked to do.
#pragma once

#include "codegen/Backend.h"
#include "compiler/driver/Pipeline.h"
#include "compiler/import/Import.h"

namespace onnxc {

enum class Emit : uint8_t { Executable, Shared, Static, Cpp, Mlir, Llvm, Ptx };

/// The dialect that a module is in, in the order of the pipeline.
enum class Stage : uint8_t { Onnx, Layer, Kernel };

struct Options {
  std::string model;
  std::string output;
  std::string depfile;
  std::string tokenizer;  ///< A path, "bytes", or empty.
  bool tokenizerIdsMatch = false;
  ImportOptions import;
  PipelineOptions pipeline;

  bool isCuda = false;
  std::vector<std::string> cpus{"native"};
  std::string triple;
  std::string gpu;
  Precision precision = Precision::Fp32;

  std::vector<int64_t> ranks;  ///< The rank counts to compile for; empty unless distributed.
  std::vector<std::string> linkedFiles;
  int64_t memoryLimit = 0;  ///< In bytes; 0 for none.

  Emit emit = Emit::Executable;
  Stage stage = Stage::Layer;
  bool printsPasses = false;
  bool json = false;

  bool hasTokenizerFile() const { return !tokenizer.empty() && tokenizer != "bytes"; }
  bool isLibrary() const { return emit == Emit::Shared || emit == Emit::Static; }
  bool isBinary() const { return isLibrary() || emit == Emit::Executable; }
};

}  // namespace onnxc
