// The values of one input or target, and their conversion into a batch.
#include "runtime/data/Feed.h"

#include <sys/mman.h>
#include <unistd.h>

#include <ranges>

namespace onnxc::runtime {

Feed::Feed(const abi::Model& model, const abi::Tensor& tensor, int64_t length,
           std::shared_ptr<const DataSource> from)
    : tensor(&tensor),
      source(std::move(from)),
      layout(model, tensor, length),
      rowShape(getRowShape(model, tensor, length)),
      rowSize(getElementCount(rowShape)),
      sourceRowSize(source->oneHotWidths.empty() ? rowSize : std::ssize(source->oneHotWidths)),
      image(rowShape),
      decode(getTypeInfo(source->array.type).getDecoder(tensor.elementType)),
      sourceRowBytes(source->isBroadcast ? 0
                                         : sourceRowSize * getTypeInfo(source->array.type).bytes),
      isFloat32Exact(source->array.type == DataType::F32 ||
                     getTypeInfo(source->array.type).bytes < 4),
      scratch(rowSize) {
  if (source->scale != 1) addAffine({rowSize, {0}, {source->scale}});
}

void Feed::addAffine(const Affine<double>& affine) {
  const auto& [runLength, centers, scales] = affines.emplace_back(affine);
  floatAffines.push_back(
      {runLength, {centers.begin(), centers.end()}, {scales.begin(), scales.end()}});
}

void Feed::readDoubles(int64_t row, double* to) const {
  const Array& values = source->array;
  const char* start = values.bytes.data() + row * sourceRowBytes;
  if (!source->oneHotWidths.empty()) {
    std::fill_n(to, rowSize, 0);
    for (int64_t width : source->oneHotWidths) {
      auto value = load<double>(std::exchange(start, start + sizeof(double)));
      to[width > 0 ? static_cast<int64_t>(value) : 0] = width > 0 ? 1 : value;
      to += std::max<int64_t>(width, 1);
    }
  } else if (values.type == DataType::F64) {
    std::memcpy(to, start, rowSize * sizeof(double));
  } else {
    for (int64_t i = 0; i < rowSize; ++i) to[i] = values[row * rowSize + i];
  }
}

template <typename Float>
void Feed::transformRow(Float* row, const Affines<Float>& steps, const Augmentation& augmentation,
                        RandomGenerator random) const {
  if (augmentation.isEnabled() && isImage()) augmentation.apply(image, row, random);
  for (const auto& [runLength, centers, scales] : steps) {
    auto apply = [&](Float& value, size_t i) { value = (value - centers[i]) * scales[i]; };
    // Two loop nests, so that the innermost loop is the one that vectorizes.
    for (Float* next = row; next < row + rowSize; next += runLength * centers.size()) {
      if (runLength == 1)
        for (size_t i = 0; i < centers.size(); ++i) apply(next[i], i);
      else
        for (size_t i = 0; i < centers.size(); ++i)
          for (Float& value : std::span(next + i * runLength, runLength)) apply(value, i);
    }
  }
}

void Feed::shiftLabels(int64_t row, int64_t* labels) const {
  int64_t length = source->array.shape.back();
  for (int64_t i = 0; i < rowSize; ++i) {
    bool hasNext = (i + 1) % length != 0 &&
                   (!source->labelMask || (*source->labelMask)[row * rowSize + i + 1] != 0);
    labels[i] = hasNext ? labels[i + 1] : abi::ignoredLabel;
  }
}

void Feed::readRow(int64_t row, void* to, const Augmentation& augmentation,
                   RandomGenerator random) const {
  // Values such as timestamps must lose their mean before they are rounded to float32.
  if (!source->oneHotWidths.empty() || (!isFloat32Exact && !affines.empty())) {
    readDoubles(row, scratch.data());
    transformRow(scratch.data(), affines, augmentation, random);
    std::copy_n(scratch.data(), rowSize, static_cast<float*>(to));
    return;
  }
  decode(source->array.bytes.data() + row * sourceRowBytes, to, rowSize);
  if (source->isShifted) shiftLabels(row, static_cast<int64_t*>(to));
  if (!affines.empty() || augmentation.isEnabled())
    transformRow(static_cast<float*>(to), floatAffines, augmentation, random);
}

/// The axes of `shape` that are not 1 are adjacent, so each statistic covers runs of one length.
int64_t Feed::getRunLength(const Shape& shape) const {
  int64_t length = 1;
  for (size_t axis = shape.size(); axis > 0 && shape[axis - 1] == 1; --axis)
    length *= rowShape[axis - 1];
  return length;
}

std::vector<Moments> Feed::measureMoments(const Shape& shape, std::span<const int64_t> rows) const {
  std::vector<MomentAccumulator> accumulators(getElementCount(shape));
  int64_t runLength = getRunLength(shape);
  std::vector<float> floats(rowSize);
  for (int64_t row : rows) {
    if (isFloat32Exact) {
      readRow(row, floats.data());
      std::ranges::copy(floats, scratch.begin());
    } else {
      readDoubles(row, scratch.data());
      transformRow(scratch.data(), affines, {}, {0, 0});
    }
    for (auto value = scratch.begin(); value != scratch.end();)
      for (MomentAccumulator& accumulator : accumulators)
        for (int64_t i = 0; i < runLength; ++i) accumulator.addValue(*value++);
  }
  return {std::from_range, std::views::transform(accumulators, &MomentAccumulator::getMoments)};
}

void Feed::addNormalization(const Shape& shape, std::span<const Moments> moments) {
  if (tensor->elementType != abi::ElementType::F32)
    fail("\"{}\" takes integers, and cannot be normalized", tensor->name);
  auto broadcasts = [](int64_t size, int64_t rowSize) { return size == 1 || size == rowSize; };
  if (!std::ranges::equal(shape, rowShape, broadcasts) ||
      rowSize % (getElementCount(shape) * getRunLength(shape)) != 0)
    fail("a row of \"{}\" has shape {}, but its saved statistics have shape {}", tensor->name,
         formatShape(rowShape), formatShape(shape));
  if (std::ssize(moments) != getElementCount(shape))
    fail("\"{}\" has {} channels, but there are means for {}", tensor->name, getElementCount(shape),
         moments.size());
  Affine<double> affine{getRunLength(shape)};
  for (auto [mean, deviation] : moments) {
    affine.centers.push_back(mean);
    affine.scales.push_back(1 / deviation);
  }
  addAffine(affine);
}

uint64_t Feed::hashRow(int64_t row) const {
  if (source->hashRow) return source->hashRow(row);
  decode(source->array.bytes.data() + row * sourceRowBytes, scratch.data(), rowSize);
  return hashBytes(
      {reinterpret_cast<const char*>(scratch.data()), static_cast<size_t>(layout.getRowBytes())});
}

uint64_t Feed::hashContents() const {
  uint64_t hash = hashBytes(source->array.bytes.view(), source->isShifted);
  for (const Affine<double>& affine : affines)
    hash = hashValues(affine.scales, hashValues(affine.centers, hash));
  return hash;
}

void Feed::uploadToDevice(Instance& instance) {
  int64_t rows = sourceRowBytes ? std::ssize(source->array.bytes) / sourceRowBytes : 0;
  deviceRows = instance.executor->uploadRows(rows, layout.getPaddedRowBytes(),
                                             [this](int64_t row, uint8_t* to) {
                                               readRow(row, to);
                                               layout.padRows(to, 1);
                                             });
}

void Feed::stageRows(Instance& instance, std::span<const int64_t> rows,
                     const Augmentation& augmentation, RandomGenerator random) const {
  bool augments = augmentation.isEnabled() && isImage();
  if (deviceRows && !augments)
    return instance.executor->stageDeviceRows(*tensor, *deviceRows, rows);
  constexpr size_t prefetchDistance = 4;  // Shuffled rows defeat the hardware prefetcher.
  const char* values = source->array.bytes.data();
  uint8_t* batch = instance.stageTensor(*tensor);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + prefetchDistance < rows.size())
      __builtin_prefetch(values + rows[i + prefetchDistance] * sourceRowBytes);
    readRow(rows[i], batch + i * layout.getRowBytes(), augmentation,
            Augmentation::getRowGenerator(i, random));
  }
  layout.padRows(batch, std::ssize(rows));
  fillPaddingRows(batch, layout.getPaddedRowBytes(), std::ssize(rows), instance.model.batch);
}

void Feed::prefetchRows(std::span<const int64_t> rows) const {
  static const size_t pageBytes = sysconf(_SC_PAGESIZE),
                      memoryBytes = pageBytes * sysconf(_SC_PHYS_PAGES);
  if (deviceRows || source->array.bytes.size() < memoryBytes / 4) return;
  for (int64_t row : rows) {
    char* start = const_cast<char*>(source->array.bytes.data()) + row * sourceRowBytes;
    size_t pageOffset = reinterpret_cast<uintptr_t>(start) % pageBytes;
    madvise(start - pageOffset, pageOffset + sourceRowBytes, MADV_WILLNEED);
  }
}

}  // namespace onnxc::runtime
