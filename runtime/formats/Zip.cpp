// ZIP archives. Offsets and field orders are those of PKWARE's APPNOTE.TXT, section 4.3.
#include "runtime/formats/Zip.h"

#include "runtime/formats/Compression.h"

namespace onnxc::runtime {
namespace {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

constexpr std::string_view localHeader = "PK\3\4", directoryEntry = "PK\1\2", end = "PK\5\6",
                           end64 = "PK\6\6", end64Locator = "PK\6\7";
constexpr u16 stored = 0, deflated = 8, zip64Extra = 1;
constexpr u32 seeZip64 = 0xFFFFFFFF;

/// The central directory, and all that follows it.
Bytes findDirectory(const Bytes& file) {
  size_t position = file.view().rfind(end, file.size() - 22);
  if (position == std::string_view::npos)
    fail("the archive is truncated: its central directory is missing");
  if (position >= 20 && file.view().substr(position - 20).starts_with(end64Locator))
    return file.dropFront(file.dropFront(file.read<u64>(position - 12)).read<u64>(48));
  return file.dropFront(file.read<u32>(position + 16));
}

Bytes findZip64Fields(Bytes extras) {
  while (extras.size() > 0 && extras.read<u16>(0) != zip64Extra)
    extras = extras.dropFront(4 + extras.read<u16>(2));
  return extras.size() > 0 ? extras.dropFront(4) : extras;
}

/// Members may overlap, so they all share one `capacity`.
ZipMember readMember(const Bytes& file, const Bytes& entry, size_t& capacity) {
  std::string name(entry.slice(46, entry.read<u16>(28)).view());
  Bytes zip64Fields = findZip64Fields(entry.slice(46 + name.size(), entry.read<u16>(30)));
  auto readSizeField = [&, next = 0](size_t offset) mutable -> u64 {
    u32 value = entry.read<u32>(offset);
    return value == seeZip64 ? zip64Fields.read<u64>(sizeof(u64) * next++) : value;
  };
  u64 size = readSizeField(24), compressedSize = readSizeField(20);
  if (std::max(size, compressedSize) > capacity) failOnExpansionLimit(file);
  capacity -= std::max(size, compressedSize);
  Bytes local = file.dropFront(readSizeField(42));
  Bytes contents = local.slice(30 + local.read<u16>(26) + local.read<u16>(28), compressedSize);

  u16 method = entry.read<u16>(10);
  if (entry.read<u16>(8) & 1)
    fail("\"{}\" is encrypted; save the archive without a password", name);
  if (method != stored && method != deflated)
    fail("\"{}\" is compressed by method {}, but only deflate is supported", name, method);
  if (method == deflated) contents = inflateRaw(contents, size);
  if (computeZipChecksum(contents.view()) != entry.read<u32>(16))
    fail("\"{}\" is corrupt: its checksum does not match", name);
  return {name, contents};
}

}  // namespace

bool isZip(const Bytes& file) {
  return file.view().starts_with(localHeader) || file.view().starts_with(end);
}

std::vector<ZipMember> readZip(const Bytes& file) {
  std::vector<ZipMember> members;
  Bytes entry = findDirectory(file);
  size_t capacity = getExpansionLimit(file);
  while (entry.view().starts_with(directoryEntry)) {
    members.push_back(readMember(file, entry, capacity));
    entry = entry.dropFront(46 + entry.read<u16>(28) + entry.read<u16>(30) + entry.read<u16>(32));
  }
  if (!entry.view().starts_with(end) && !entry.view().starts_with(end64))
    fail("the archive's central directory is corrupt");
  return members;
}

// Always ZIP64, as NumPy writes it, so that one code path handles every size.
void writeZip(const std::vector<ZipEntry>& entries, Writer out) {
  constexpr u16 version = 45, utf8Names = 1 << 11, midnight = 0, firstDayOf1980 = 0x21;
  std::string directory;
  u64 start = 0;
  for (const auto& [name, header, body] : entries) {
    u64 size = header.size() + body.size(), offset = start;
    std::string common, local(localHeader);
    appendBytes(common, version, utf8Names, stored, midnight, firstDayOf1980,
                computeZipChecksum(body.view(), computeZipChecksum(header)), seeZip64, seeZip64,
                static_cast<u16>(name.size()));

    appendBytes(local += common, u16{20});
    appendBytes(local += name, zip64Extra, u16{16}, size, size);
    print(out, local += header);
    print(out, body.view());
    start += local.size() + body.size();

    appendBytes(directory += directoryEntry, version);
    appendBytes(directory += common, u16{28}, u16{0}, u16{0}, u16{0}, u32{0}, seeZip64);
    appendBytes(directory += name, zip64Extra, u16{24}, size, size, offset);
  }
  u64 count = entries.size(), length = directory.size();
  appendBytes(directory += end64, u64{44}, version, version, u32{0}, u32{0}, count, count, length,
              start);
  appendBytes(directory += end64Locator, u32{0}, start + length, u32{1});
  appendBytes(directory += end, u16{0}, u16{0}, u16{0xFFFF}, u16{0xFFFF}, seeZip64, seeZip64,
              u16{0});
  print(out, directory);
}

}  // namespace onnxc::runtime
