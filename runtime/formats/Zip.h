// ZIP archives, with or without the ZIP64 extensions.
#pragma once

#include <vector>

#include "runtime/host/FileSystem.h"

namespace onnxc::runtime {

struct ZipMember {
  std::string name;
  Bytes contents;
};

bool isZip(const Bytes& file);

/// Members that are not in `requestedNames` are listed without values, and may have any type.
std::vector<ZipMember> readZip(const Bytes& file);

/// A member whose contents are `header` followed by `body`, so that a large body is not copied.
struct ZipEntry {
  std::string name, header;
  Bytes body;
};
void writeZip(const std::vector<ZipEntry>& entries, Writer out);

}  // namespace onnxc::runtime
