// Decompresses raw deflate streams and gzip files with zlib.
#include "runtime/formats/Compression.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <climits>
#include <optional>

namespace onnxc::runtime {
namespace {

// zlib encodes the wrapper in the window size.
enum Wrapper : int8_t { Raw = -MAX_WBITS, Gzip = MAX_WBITS + 16 };

/// Wraps around if `output` is too small. Returns the inflated size, or a size above `limit`.
size_t inflateInto(std::string& output, const Bytes& compressed, Wrapper wrapper, size_t limit) {
  z_stream stream{};
  if (inflateInit2(&stream, wrapper) != Z_OK) throw std::bad_alloc();
  std::unique_ptr<z_stream, decltype(&inflateEnd)> streamOwner(&stream, inflateEnd);

  size_t consumed = 0, produced = 0;
  for (int status = Z_OK;
       (status != Z_STREAM_END || consumed < compressed.size()) && produced <= limit;) {
    if (status == Z_STREAM_END) inflateReset(&stream);  // A gzip file may have several members.
    size_t position = produced % output.size();
    stream.next_in = reinterpret_cast<const Bytef*>(compressed.data() + consumed);
    stream.next_out = reinterpret_cast<Bytef*>(output.data() + position);
    consumed += stream.avail_in = std::min<size_t>(compressed.size() - consumed, UINT_MAX);
    produced += stream.avail_out = std::min<size_t>(output.size() - position, UINT_MAX);
    status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END)
      fail("the compressed data is corrupt: {}",
           stream.msg ? stream.msg : "the stream is truncated");
    consumed -= stream.avail_in;
    produced -= stream.avail_out;
  }
  return produced;
}

/// Empty if the result exceeds `limit` bytes. Inflates twice if it exceeds `expectedSize`.
std::optional<Bytes> inflateAll(const Bytes& compressed, Wrapper wrapper, size_t expectedSize,
                                size_t limit) {
  constexpr size_t maxDeflateRatio = 1032, margin = 1 << 16;
  bool isPlausible = expectedSize <= std::min(limit, compressed.size() * maxDeflateRatio);
  std::string output((isPlausible ? expectedSize : 0) + margin, '\0');
  size_t size = inflateInto(output, compressed, wrapper, limit);
  if (size > limit) return std::nullopt;
  if (size > output.size()) return inflateAll(compressed, wrapper, size, limit);
  output.resize(size);
  return Bytes(std::move(output));
}

}  // namespace

size_t getExpansionLimit(const Bytes& file) { return (size_t{256} << 20) + 100 * file.size(); }

void failOnExpansionLimit(const Bytes& file) {
  fail("the file expands to more than {} MB; if that size is correct, uncompress it first",
       getExpansionLimit(file) >> 20);
}

Bytes inflateRaw(const Bytes& compressed, size_t size) {
  std::optional<Bytes> contents = inflateAll(compressed, Raw, size, size);
  if (!contents) fail("the compressed data is corrupt: it exceeds its declared size");
  return *contents;
}

Bytes gunzipIfNeeded(const Bytes& file) {
  if (!file.view().starts_with("\x1F\x8B\x08")) return file;
  std::optional<Bytes> contents =
      inflateAll(file, Gzip, file.read<uint32_t>(file.size() - 4), getExpansionLimit(file));
  if (!contents) failOnExpansionLimit(file);
  return *contents;
}

uint32_t computeZipChecksum(std::string_view bytes, uint32_t previous) {
  if (bytes.empty()) return previous;
  return crc32_z(previous, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace onnxc::runtime
