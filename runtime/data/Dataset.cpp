// Validated rows of data, and their staging into batches.
#include "runtime/data/Dataset.h"

#include "runtime/data/DataFile.h"

namespace onnxc::runtime {

void Dataset::stageRows(Instance& instance, std::span<const int64_t> batch,
                        const Augmentation& augmentation, RandomGenerator random) const {
  int64_t first = 0, count = std::ssize(batch);
  if (instance.rankCount > 1) {
    int64_t rowsPerRank = (count + instance.rankCount - 1) / instance.rankCount;
    first = std::min(rowsPerRank * instance.rank, count);
    count = std::min(rowsPerRank, count - first);
    instance.setScalar(instance.scalars.firstRow, first);
  }
  // A rank with no rows still joins the all-reduce, with one padding row.
  std::span<const int64_t> localRows = count > 0 ? batch.subspan(first, count) : batch.first(1);
  for (const Feed& feed : feeds)
    feed.stageRows(instance, localRows, augmentation, Augmentation::getRowGenerator(first, random));
  instance.setScalar(instance.scalars.rowCount, count);
  instance.setScalar(instance.scalars.length, length);
  requireDataNotTruncated();
}

std::vector<int64_t> Dataset::readLabels(std::span<const int64_t> selectedRows) const {
  const Feed& target = feeds.back();
  std::vector<int64_t> found(selectedRows.size() * target.rowSize);
  std::vector<float> probabilities(target.rowSize);
  for (int64_t* next = found.data(); int64_t row : selectedRows) {
    if (target.tensor->elementType == abi::ElementType::I64) {
      target.readRow(row, next);
    } else {
      target.readRow(row, probabilities.data());
      std::ranges::transform(probabilities, next, [](float value) { return value > 0.5; });
    }
    next += target.rowSize;
  }
  return found;
}

bool Dataset::hasLossTerms() const {
  bool hasLabels = objective->target && objective->target->domain == abi::Domain::Labels &&
                   !std::strchr(objective->loss, '+');
  auto weights = std::ranges::find(feeds, abi::Domain::Weights,
                                   [](const Feed& feed) { return feed.tensor->domain; });
  auto isLabel = [](int64_t label) { return label != abi::ignoredLabel; };
  return std::ranges::any_of(rows, [&](const int64_t& row) {
    return (weights == feeds.end() || weights->source->array[row * weights->rowSize] > 0) &&
           (!hasLabels || std::ranges::any_of(readLabels({&row, 1}), isLabel));
  });
}

uint64_t Dataset::hashContents() const {
  uint64_t hash = 1;
  for (const Feed& feed : feeds) hash = mixBits(hash) + feed.hashContents();
  return hash;
}

}  // namespace onnxc::runtime
