// A module's globals by symbol, for the passes that add state to it.
#pragma once

#include "dialects/layer/Module.h"
#include "dialects/layer/Tensor.h"

namespace onnxc::layer {

/// The prefix of the globals in which `@forward` saves values for `@backward`.
inline constexpr StringLiteral savedPrefix = "saved";

class GlobalTable {
 public:
  explicit GlobalTable(ModuleOp module) : module(module), symbols(module) {}

  /// The global that a read or a write names.
  GlobalOp getAccessed(Operation* access) const;
  /// The global whose shape and layout this one has, such as a gradient's parameter.
  GlobalOp getLikeTarget(GlobalOp global) const {
    return symbols.lookup<GlobalOp>(*global.getLike());
  }
  SmallVector<WriteOp> getWrites(Block& program, Role role) const;

  // These declare the global on first use.
  GlobalOp declare(const Twine& symbol, StringRef label, Role role, ShapeRef shape = {},
                   Element element = Element::F32);
  /// Declares `PREFIX.LABEL`, with the shape and layout of `weight`.
  GlobalOp declareLike(StringRef prefix, GlobalOp weight, Role role);
  GlobalOp getRuntimeScalar(StringRef name);
  GlobalOp declareHyperparameter(StringRef name, double initial);

 private:
  ModuleOp module;
  SymbolTable symbols;
};

inline bool isFloat(GlobalOp global) { return getElementType(global.getType()) == Element::F32; }
/// Whether `global` is a float tensor of the model that training changes.
inline bool isTrainedWeight(GlobalOp global) {
  return is_contained({Role::Parameter, Role::Statistic}, global.getRole()) && isFloat(global);
}

inline Location getUpdateLocation(ModuleOp module) {
  return getBackwardLocation(module.getContext(), "update");
}

/// The programs that change the parameters: `@update` if there is one, else each `@step.L`.
SmallVector<Block*> getUpdatingPrograms(ModuleOp module);

/// Builds at the end of a program, with a location that `profile` shows.
struct Appender {
  Appender(Block& program, Location loc)
      : ops(OpBuilder::atBlockTerminator(&program)), builder(ops, loc) {}
  Appender(Block& program, StringRef name)
      : Appender(program, NameLoc::get(StringAttr::get(program.front().getContext(), name))) {}

  OpBuilder ops;
  Builder builder;
};

}  // namespace onnxc::layer
