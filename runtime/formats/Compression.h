// Decompresses raw deflate streams and gzip files with zlib.
#pragma once

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// The maximum decompressed size of `file`, which guards against decompression bombs.
size_t getExpansionLimit(const Bytes& file);
[[noreturn]] void failOnExpansionLimit(const Bytes& file);

Bytes inflateRaw(const Bytes& compressed, size_t size);

/// Returns a file that is not gzip unchanged.
Bytes gunzipIfNeeded(const Bytes& file);

uint32_t computeZipChecksum(std::string_view bytes, uint32_t previous = 0);

}  // namespace onnxc::runtime
