// Splits a corpus into windows of tokens, each token labeled with the next one.
#pragma once

#include "runtime/data/DataSource.h"

namespace onnxc::runtime {

/// `file` is text, or token ids as a .npy file. The tokens stay in a mapped file.
DataSources readCorpus(const std::string& path, const Bytes& file, const abi::Model& model);

}  // namespace onnxc::runtime
