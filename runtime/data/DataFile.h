// Reads data files so that another program's writes cannot silently change or crash a run.
#pragma once

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// A small file is copied. A large one is mapped, and watched for as long as its bytes are in use.
Bytes readDataFile(const std::string& path);

/// Fails if a read has passed the end of a mapped file that shrank. It makes no system call.
void requireDataNotTruncated();
/// Fails if a mapped file has been modified in any way.
void requireDataUnchanged();

}  // namespace onnxc::runtime
