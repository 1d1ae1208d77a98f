// Reads a directory of images, with a subdirectory for each class.
#pragma once

#include "runtime/data/Augmentation.h"
#include "runtime/data/DataSource.h"
#include "runtime/data/PreprocessingSpec.h"

namespace onnxc::runtime {

/// Empty unless the model has one input, whose rows can be images.
std::optional<ImageShape> findImageShape(const abi::Model& model);

/// Decodes and resizes every image once. For prediction, `path` may be any directory of images, or
/// just one. Classes that `preprocessing` does not name yet are named after the subdirectories.
DataSources readImages(const std::string& path, const abi::Model& model, int threads,
                       Purpose purpose, Preprocessing& preprocessing);

}  // namespace onnxc::runtime
