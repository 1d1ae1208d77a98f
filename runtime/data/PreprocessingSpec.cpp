// Serializes the preprocessing as JSON.
#include "runtime/data/PreprocessingSpec.h"

#include <nlohmann/json.hpp>

#include "runtime/host/Console.h"
#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Moments, mean, deviation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Column, name, moments, categories)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Standardization, shape, moments)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Preprocessing, scales, channels, standardization,
                                                scaledOutput, resize, pixelMax, columns, delimiter,
                                                decimalMark, labels, classes, classifies,
                                                shiftLabels)

Preprocessing Preprocessing::parse(std::string_view text) try {
  return text.empty() ? Preprocessing() : json::parse(text).get<Preprocessing>();
} catch (const json::exception& error) {
  fail("the preprocessing metadata is corrupt: {}", error.what());
}

std::string Preprocessing::serialize() const try {
  json description = *this;
  if (description == json(Preprocessing())) return "";
  // Libraries compare the text from this key to the end, so it must sort last.
  if (standardization.empty()) description.erase("standardization");
  return description.dump();
} catch (const json::type_error&) {
  fail("a column's or a class's name is not UTF-8 text; save the data as UTF-8");
}

void Preprocessing::defineClasses(StringList names, const abi::Model& model, bool isTraining) {
  classes = std::move(names);
  int64_t classCount = getMaxClassCount(model);
  if (classCount > 0 && std::ssize(classes) > classCount)
    fail("the data has {0} classes, but the model has {1}; compile it with --head {0}",
         classes.size(), classCount);
  if (std::ssize(classes) < classCount && !isTraining)
    fail(
        "the data names {} of the model's {} classes ({}), and the model has no saved class names "
        "to give their indices; include every class, or label the data with class numbers",
        classes.size(), classCount, quoteNames(classes));
  logMessage("classes, from 0: {}", quoteNames(classes));
  if (std::ssize(classes) < classCount)
    logMessage(
        "note: the data has {0} of the model's {1} classes; --head {0} would resize the output to "
        "match",
        classes.size(), classCount);
}

}  // namespace onnxc::runtime
