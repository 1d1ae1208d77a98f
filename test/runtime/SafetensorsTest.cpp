// The portable runtime's JSON and CRC-32, checked against nlohmann/json and known values.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "runtime/formats/SafetensorsFile.h"
#include "runtime/portable/Crc32.h"

namespace onnxc::runtime {
namespace {

const std::string specialCharacters("a\"\\/\n\x01\0 é€𝄞", 17);

/// Reads a file with this header and one byte of data.
Safetensors readWithHeader(const std::string& header) {
  std::string file;
  appendBytes(file, uint64_t{header.size()});
  return readSafetensors(Bytes(file + header + "x"));
}

std::string decodeMetadata(const std::string& escaped) {
  return readWithHeader(R"({"__metadata__":{"key":")" + escaped + "\"}}").metadata.at("key");
}

TEST(Safetensors, WritesAHeaderThatAnotherParserReads) {
  Array array(DataType::U8, {1, 1}, Bytes(std::string("x")));
  std::string file = writeToString([&](Writer out) {
    writeSafetensors({{{specialCharacters, array}}, {{"key", specialCharacters}}}, out);
  });
  auto header = nlohmann::json::parse(file.substr(8, file.size() - 9));
  EXPECT_EQ(header["__metadata__"]["key"], specialCharacters);
  EXPECT_EQ(header[specialCharacters]["shape"], (Shape{1, 1}));
}

TEST(Safetensors, ReadsAnotherWritersHeaderAndRejectsEachTruncation) {
  nlohmann::json entry{{"dtype", "U8"}, {"shape", Shape{}}, {"data_offsets", {0, 1}}};
  std::string header =
      nlohmann::json{{specialCharacters, entry}}.dump(2, ' ', /*ensure_ascii=*/true);
  EXPECT_EQ(readWithHeader(header).arrays.at(0).name, specialCharacters);
  for (size_t size = 0; size < header.size(); ++size)
    EXPECT_THROW(readWithHeader(header.substr(0, size)), Error);
}

TEST(Safetensors, DecodesUnicodeEscapesToUtf8) {
  EXPECT_EQ(decodeMetadata(R"(\u0041\u00e9\u20AC\ud834\uDD1E)"), "Aé€𝄞");
  for (const char* invalid : {R"(\u00g9)", R"(\u12)", R"(\ud834)", R"(\ud834\u0041)", R"(\x)"})
    EXPECT_THROW(decodeMetadata(invalid), Error) << invalid;
}

TEST(Crc32, MatchesTheStandardCheckValues) {
  Crc32<> zlib;
  Crc32<0x82F63B78> castagnoli;
  print(zlib, "123456789");
  print(castagnoli, "123456789");
  EXPECT_EQ(zlib.getValue(), 0xCBF43926);
  EXPECT_EQ(castagnoli.getValue(), 0xE3069283);
}

}  // namespace
}  // namespace onnxc::runtime
