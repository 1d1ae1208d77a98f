// An update rule from an ONNX file, which is lowered once for each shape of parameter.
//
// Its inputs are `weight`, `gradient`, `step`, state and hyperparameters. An input X is state if
// there is an output `new_X`, and else a hyperparameter. The output `new_weight` is the result.
#include "compiler/training/Optimizers.h"
#include "compiler/training/UserGraph.h"

namespace onnxc::layer {
namespace {

/// A hyperparameter's name becomes a flag, a field in a header, and a symbol beside the runtime's.
bool isValidHyperparameterName(StringRef name) {
  auto isAllowed = [](char c) { return llvm::isLower(c) || llvm::isDigit(c) || c == '_'; };
  return !name.empty() && llvm::isLower(name[0]) && all_of(name, isAllowed) &&
         !is_contained({"loss", "loss_weight", "rows", "seed", "fault", "part", "correct",
                        "counted", "first_row", "threads", "memory", "predict", "update"},
                       name);
}

class UserRule {
 public:
  UserRule(const SharedState& s, UserGraph& graph) : graph(graph), scalars{{"step", s.step}} {
    std::vector<std::string> updatedNames;
    for (onnx::OutputOp output : graph.getOutputs()) {
      output.setDimsAttr(ArrayAttr::get(output.getContext(), {}));
      StringRef name = output.getLabel();
      require(name.consume_front("new_") && name != "gradient" && name != "step" &&
                  any_of(graph.getInputs(), [&](auto in) { return in.getLabel() == name; }),
              "{}: the output \"{}\" is not new_weight, nor new_X for an state input X", graph.file,
              output.getLabel().str());
      updatedNames.push_back(name.str());
    }
    require(is_contained(updatedNames, "weight"), "{} has no output \"new_weight\"", graph.file);

    for (onnx::InputOp input : graph.getInputs()) {
      std::string name = input.getLabel().str();
      bool isScalar = input.getDims().empty();
      bool mayBeState = name != "weight" && name != "gradient";
      if (!mayBeState || is_contained(updatedNames, name)) {
        if (!mayBeState || !isScalar) shapedInputs.push_back(input);
        if (mayBeState) states[name] = isScalar;
        continue;
      }
      require(isScalar, "{}: \"{}\" must be a scalar, or else have an output \"new_{}\"",
              graph.file, name, name);
      if (name == "step") continue;
      require(isValidHyperparameterName(name),
              "{}: a setting cannot be named \"{}\"; use lowercase letters, digits and _, and no "
              "name that the runtime reserves",
              graph.file, name);
      scalars[name] = s.readHyperparameter(name, name == "lr" ? 1e-3 : NAN);
    }
  }

  Tensor apply(const ParameterState& p) {
    auto getStore = [&](const std::string& name) -> const StateStore& {
      return states.at(name) ? p.scalars : p;
    };
    auto bindGlobal = [&](GlobalOp input) {
      std::string name = getDisplayName(input).str();
      if (name == "weight" || name == "gradient") return name == "weight" ? p.weight : p.gradient;
      return states.contains(name) ? getStore(name).readState(name) : scalars.at(name);
    };
    auto outputs =
        inlineGraph(*p.builder, lowerForShape(p.weight.shape()), bindGlobal, p.firstStream);
    auto getUpdated = [&](const std::string& name, Tensor old) {
      Tensor value = toFloat(outputs.at("new_" + name));
      require(value.shape() == old.shape(), "{}: \"new_{}\" has shape {}, but \"{}\" has shape {}",
              graph.file, name, value.shape(), name, old.shape());
      return value;
    };
    for (const std::string& name : make_first_range(states))
      getStore(name).updateState(name, [&](Tensor old) { return getUpdated(name, old); });
    return getUpdated("weight", p.weight);
  }

 private:
  ModuleOp lowerForShape(ShapeRef shape) {
    OwningOpRef<ModuleOp>& cached = lowered[shape.vec()];
    if (cached) return *cached;
    auto declared = map_to_vector(shapedInputs, [](onnx::InputOp in) { return in.getDims(); });
    for (onnx::InputOp input : shapedInputs)
      input.setDimsAttr(OpBuilder(input).getI64ArrayAttr(shape));
    cached = graph.lower();
    for (auto [input, dims] : zip(shapedInputs, declared)) input.setDimsAttr(dims);
    return *cached;
  }

  UserGraph& graph;
  std::map<std::string, Tensor> scalars;
  std::map<std::string, bool> states;       ///< Whether each is a scalar.
  SmallVector<onnx::InputOp> shapedInputs;  ///< The inputs that take the parameter's shape.
  std::map<std::vector<int64_t>, OwningOpRef<ModuleOp>> lowered;
};

}  // namespace

UpdateRule createUserRule(const SharedState& s, UserGraph& graph) {
  return std::bind_front(&UserRule::apply, std::make_shared<UserRule>(s, graph));
}

}  // namespace onnxc::layer
