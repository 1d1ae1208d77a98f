// Runs the programs of a `layer` module in float64, for tests to compare compiled code with.
//
// It first prints `SYMBOL ROLE LABEL ELEMENT SIZES...` for each global, and an empty line. Then it
// obeys `set SYMBOL VALUES...`, `get SYMBOL` (one line of values) and `run PROGRAM`.
#include <iostream>
#include <map>
#include <sstream>

#include "dialects/layer/Evaluator.h"
#include "dialects/layer/Module.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Parser/Parser.h"

using namespace mlir;
using namespace onnxc::layer;

using Globals = std::map<std::string, Array>;

static Globals declare(ModuleOp module) {
  constexpr std::array elements = {"float64", "int64", "bool"};
  Globals globals;
  for (GlobalOp global : module.getOps<GlobalOp>()) {
    Element element = getElementType(global.getType());
    auto initial = dyn_cast_if_present<DenseElementsAttr>(global.getInitialAttr());
    globals.emplace(global.getSymName(),
                    initial ? Array(initial) : Array(getShape(global), element));
    fmt::println("{} {} {} {} {}", global.getSymName().str(), stringifyRole(global.getRole()).str(),
                 getDisplayName(global).str(), elements[llvm::to_underlying(element)],
                 fmt::join(getShape(global), " "));
  }
  fmt::println("");
  return globals;
}

static void run(func::FuncOp program, Globals& globals) {
  const Globals before = globals;
  std::map<Operation*, Array> results;
  auto valueOf = [&](Value value) -> const Array* { return &results.at(value.getDefiningOp()); };
  for (Operation& op : program.front().without_terminator()) {
    if (auto read = dyn_cast<ReadOp>(op)) {
      results.emplace(&op, before.at(read.getGlobal().str()));
    } else if (auto write = dyn_cast<WriteOp>(op)) {
      if (!write.getCondition() || is_contained(valueOf(write.getCondition())->toIntegers(), 1))
        globals.at(write.getGlobal().str()) = *valueOf(write.getValue());
    } else {
      results.emplace(&op, evaluate(&op, llvm::map_to_vector(op.getOperands(), valueOf)));
    }
  }
}

static void assign(Array& array, std::istream& words) {
  std::string word;
  for (Scalar& value : array.values) {
    words >> word;
    value = array.element == Element::F32 ? Scalar{.floating = std::strtod(word.c_str(), nullptr)}
                                          : Scalar{.integer = std::stoll(word)};
  }
}

int main(int argc, char** argv) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<func::FuncDialect, LayerDialect>();
  auto module = parseSourceFile<ModuleOp>(argc > 1 ? argv[1] : "", &context);
  if (!module) return 1;
  Globals globals = declare(*module);
  for (std::string line; std::fflush(stdout) == 0 && std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command, name;
    words >> command >> name;
    if (command == "run")
      run(module->lookupSymbol<func::FuncOp>(name), globals);
    else if (command == "set")
      assign(globals.at(name), words);
    else if (globals.at(name).element == Element::F32)
      fmt::println("{}", fmt::join(globals.at(name).toFloats(), " "));
    else
      fmt::println("{}", fmt::join(globals.at(name).toIntegers(), " "));
  }
}
