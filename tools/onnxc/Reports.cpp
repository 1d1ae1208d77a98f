// The reports: one on a model, and one on the operators that the compiler knows.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "compiler/driver/Compilation.h"
#include "compiler/onnx_to_layer/Node.h"
#include "dialects/kernel/Kernel.h"
#include "dialects/layer/Module.h"
#include "tools/onnxc/Reports.h"

namespace onnxc {
namespace {

using namespace layer;
using Json = nlohmann::ordered_json;

Json describeTensor(StringRef name, onnx::DataType type, ShapeRef shape) {
  return {{"name", name}, {"type", stringifyDataType(type)}, {"shape", shape.vec()}};
}

Json describeGlobals(ModuleOp module, Role role) {
  Json all = Json::array();
  for (GlobalOp global : module.getOps<GlobalOp>())
    if (global.getRole() == role)
      all.push_back(describeTensor(getDisplayName(global),
                                   onnx::toDataType(global.getDeclaredType().value_or(0)),
                                   getShape(global)));
  return all;
}

Json describeLayers(ModuleOp module) {
  Json all = Json::array();
  for (NodeShapeAttr node : getTypedAttr<NodeShapesAttr>(module).getValues())
    all.push_back({{"name", node.getNode().getValue()},
                   {"operator", node.getOpType().getValue()},
                   {"shape", node.getShape().asArrayRef().vec()}});
  return all;
}

int64_t countParameters(ModuleOp module) {
  int64_t total = 0;
  for (GlobalOp global : module.getOps<GlobalOp>())
    if (global.getRole() == Role::Parameter) total += countElements(getShape(global));
  return total;
}

Json describeWeights(Compilation& compilation) {
  Json all = Json::array();
  for (const Weight& weight : compilation.imported.weights) {
    all.push_back(describeTensor(weight.name, weight.type, weight.shape));
    all.back().update({{"role", weight.isAdapted ? "adapted" : stringifyRole(weight.role)},
                       {"reason", weight.reason}});
  }
  return all;
}

struct StepCost {
  int64_t flops = 0, bytes = 0, launchCount = 0;
};

/// Of a training step, or of a prediction where nothing trains.
StepCost measureStep(ModuleOp module) {
  StepCost largest;
  for (func::FuncOp program : module.getOps<func::FuncOp>()) {
    if (!hasProgramKind(program, {ProgramKind::Predict, ProgramKind::Step})) continue;
    StepCost cost;
    program.walk([&](kernel::LaunchOp launch) {
      cost.flops += launch.getFlopsAttr().getInt();
      cost.bytes += launch.getBytesAttr().getInt();
      ++cost.launchCount;
    });
    if (cost.flops >= largest.flops) largest = cost;
  }
  return largest;
}

std::string formatCell(const Json& value) {
  if (value.is_array()) return fmt::to_string(value.get<std::vector<int64_t>>());
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void printTable(const Json& rows) {
  std::map<std::string, size_t> widths;
  for (const Json& row : rows)
    for (const auto& [column, value] : row.items())
      widths[column] = std::max(widths[column], formatCell(value).size());
  for (const Json& row : rows) {
    std::string line;
    for (const auto& [column, value] : row.items())
      line += fmt::format("  {:{}}", formatCell(value), widths[column]);
    fmt::println("{}", StringRef(line).rtrim().str());
  }
}

}  // namespace

void inspectModel(const Options& options) {
  Compilation compilation(options);
  compilation.advanceTo(Stage::Layer);
  ModuleOp module = compilation.getModule();
  Json report = {{"inputs", describeGlobals(module, Role::Input)},
                 {"outputs", describeGlobals(module, Role::Output)},
                 {"layers", describeLayers(module)},
                 {"initializers", describeWeights(compilation)},
                 {"batch", getBatchSize(module)},
                 {"parameters", countParameters(module)}};
  if (auto dependency = getTypedAttr<BatchAttr>(module).getCrossBatchNode())
    report["short_batch_obstacle"] = dependency.getValue();
  compilation.advanceTo(Stage::Kernel);
  StepCost step = measureStep(module);
  report["flops_per_step"] = step.flops;
  report["memory_bytes"] = getTypedAttr<kernel::ArenaInfoAttr>(module).getBytes();
  // On a GPU, one more kernel brings each step its batch.
  if (options.json)
    report["step"] = {{"launch_count", step.launchCount + options.isCuda},
                      {"bytes_moved", step.bytes},
                      {"arena_bytes", report["memory_bytes"]}};

  if (options.json)
    return fmt::println("{}", report.dump(2, ' ', false, Json::error_handler_t::replace));
  for (const auto& [key, value] : report.items()) {
    std::string title = key;
    std::ranges::replace(title, '_', ' ');
    fmt::println("{}:{}", title, value.is_array() ? "" : " " + formatCell(value));
    if (value.is_array()) printTable(value);
  }
}

void listOperators() {
  fmt::print(R"(# Operators

`onnxc operators` prints this page from the tables that the compiler uses.

Each operator has the meaning of the opset that the model imports, from 6 to 27, and a gradient for
every float input that it varies smoothly with. Inputs that decide a shape must be known at compile
time. Floating-point types are computed as float32 and integers as int64, so a uint64 of 2⁶³ or more compares
as negative. Strings, complex numbers, 8-bit floats, types narrower than a byte, and operators that
are not listed here are refused by name.
)");
  for (const lower::OperatorGroup& family : lower::getOperatorGroups()) {
    fmt::println("\n## {}\n", family.title);
    std::string line;
    for (const lower::Operator& entry : family.operators) {
      constexpr size_t pageWidth = 100;
      std::string word = entry.name + std::string(&entry == &family.operators.back() ? "." : ",");
      if (line.size() + word.size() >= pageWidth) fmt::println("{}", std::exchange(line, ""));
      line += (line.empty() ? "" : " ") + word;
    }
    fmt::println("{}", line);
    const char* gap = "\n";
    for (const lower::Operator& entry : family.operators)
      if (*entry.note != '\0')
        fmt::println("{}- **{}**: {}.", std::exchange(gap, ""), entry.name, entry.note);
  }
}

}  // namespace onnxc
