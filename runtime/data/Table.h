// Turns a table's columns into a model's inputs and target.
#pragma once

#include "runtime/data/Augmentation.h"
#include "runtime/data/DataSource.h"
#include "runtime/data/PreprocessingSpec.h"
#include "runtime/formats/Csv.h"
#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {

struct TableOptions {
  StringList labels, columns, ignore, categorical;
  bool standardize = false;
  CsvOptions csv;
};

/// Determines what `preprocessing` does not yet specify: the label, its classes, the columns and
/// their categories. Columns are found by name, so their order in the file does not matter.
DataSources readTable(const std::string& path, const Bytes& file, const abi::Model& model,
                      const TableOptions& options, Purpose purpose, Preprocessing& preprocessing);

/// Moves the statistics that earlier releases saved with each column into `standardization`.
void upgradeColumnMoments(const abi::Model& model, Preprocessing& preprocessing);

}  // namespace onnxc::runtime
