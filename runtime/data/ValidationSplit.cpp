// Divides a dataset's rows between training and validation, for --valid-split.
#include "runtime/data/ValidationSplit.h"

#include <cmath>

namespace onnxc::runtime {
namespace {

uint64_t hashRow(const Dataset& data, Role role, int64_t row) {
  uint64_t hash = 0;
  for (const Feed& feed : data.feeds)
    if (feed.tensor->role == role && !feed.source->isBroadcast)
      hash = mixBits(hash) + feed.hashRow(row);
  return hash;
}

/// Equal inputs get equal keys, so that duplicates cannot leak. The exception is an input that
/// makes up much of the data, as in a table of a few categories: holding it out whole would remove
/// a category from training, so each of its occurrences gets its own key.
std::vector<uint64_t> computeKeys(const Dataset& data) {
  std::vector<uint64_t> keys;
  for (int64_t row : data.rows) keys.push_back(hashRow(data, Role::Input, row));

  std::vector<uint64_t> sorted = keys, frequent;
  std::ranges::sort(sorted);
  size_t maxCopies = std::max<size_t>(20, keys.size() / 20);
  for (size_t i = 0; i + maxCopies < sorted.size(); ++i)
    if (sorted[i] == sorted[i + maxCopies]) frequent.push_back(sorted[i]);

  std::map<uint64_t, uint64_t> occurrences;
  for (size_t row = 0; row < keys.size(); ++row) {
    if (!std::ranges::binary_search(frequent, keys[row])) continue;
    uint64_t key = mixBits(keys[row]) + hashRow(data, Role::Target, data.rows[row]);
    keys[row] = mixBits(key + occurrences[key]++);
  }
  return keys;
}

Split splitByContent(const Dataset& data, double fraction) {
  std::vector<uint64_t> keys = computeKeys(data);
  auto [minKey, maxKey] = std::ranges::minmax(keys);
  if (minKey == maxKey)
    fail("--valid-split needs distinct rows, but all {} have the same inputs", keys.size());
  // The clamp leaves a row on each side of a small dataset.
  uint64_t threshold = std::clamp(static_cast<uint64_t>(fraction * 0x1p64), minKey + 1, maxKey);
  Split split;
  for (size_t row = 0; row < keys.size(); ++row)
    (keys[row] < threshold ? split.validation : split.training).push_back(data.rows[row]);
  return split;
}

}  // namespace

Split splitRows(const Dataset& data, double fraction, SplitMethod method) {
  if (fraction == 0) return {data.rows};
  if (method == SplitMethod::ByContent) return splitByContent(data, fraction);
  RowIndices rows = data.rows;
  int64_t count = std::llround(fraction * static_cast<double>(rows.size()));
  if (count == 0 || count == std::ssize(rows))
    fail("--valid-split {} would hold out {} of the {} rows", fraction, count, rows.size());
  if (method == SplitMethod::ByIndex) RandomGenerator(0, -1).shuffle(rows);
  Split split{{rows.begin(), rows.end() - count}, {rows.end() - count, rows.end()}};
  std::ranges::sort(split.training);
  std::ranges::sort(split.validation);
  return split;
}

}  // namespace onnxc::runtime
