// TensorBoard's event files: a series of TFRecords, each holding an `Event` message.
#pragma once

#include <bit>
#include <chrono>
#include <span>

#include "runtime/host/Protobuf.h"
#include "runtime/portable/Crc32.h"

namespace onnxc::runtime::tensorboard {

/// CRC-32C, rotated and offset as TFRecord specifies.
inline uint32_t computeMaskedChecksum(std::string_view bytes) {
  Crc32<0x82F63B78> crc;
  print(crc, bytes);
  return std::rotr(crc.getValue(), 15) + 0xA282EAD8;
}

inline std::string encodeEvent(const std::string& fields) {
  constexpr int wallTimeField = 1;
  std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::string message = protobuf::encodeField(wallTimeField, now.count()) + fields, record;
  appendBytes(record, uint64_t{message.size()});
  appendBytes(record, computeMaskedChecksum(record));
  appendBytes(record += message, computeMaskedChecksum(message));
  return record;
}

inline std::string encodeVersionEvent() {
  constexpr int fileVersionField = 3;
  return encodeEvent(protobuf::encodeField(fileVersionField, "brain.Event:2"));
}

inline std::string encodeScalarEvent(int64_t step,
                                     std::span<const std::pair<std::string, double>> scalars) {
  using protobuf::encodeField;
  constexpr int stepField = 2, summaryField = 5, valueField = 1, tagField = 1, simpleValueField = 2;
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary +=
        encodeField(valueField, encodeField(tagField, tag) +
                                    encodeField(simpleValueField, static_cast<float>(value)));
  return encodeEvent(encodeField(stepField, step) + encodeField(summaryField, summary));
}

}  // namespace onnxc::runtime::tensorboard
