// Finds and declares globals and programs.
#include "compiler/training/GlobalTable.h"

namespace onnxc::layer {

GlobalOp GlobalTable::getAccessed(Operation* access) const {
  return symbols.lookup<GlobalOp>(access->getAttrOfType<FlatSymbolRefAttr>("global").getAttr());
}

SmallVector<WriteOp> GlobalTable::getWrites(Block& program, Role role) const {
  return filter_to_vector(program.getOps<WriteOp>(),
                          [&](WriteOp write) { return getAccessed(write).getRole() == role; });
}

GlobalOp GlobalTable::declare(const Twine& symbol, StringRef label, Role role, ShapeRef shape,
                              Element element) {
  if (auto existing = symbols.lookup<GlobalOp>(symbol.str())) return existing;
  GlobalOp global = declareGlobal(module, symbol, label, role, shape, element);
  symbols.insert(global);
  return global;
}

GlobalOp GlobalTable::declareLike(StringRef prefix, GlobalOp weight, Role role) {
  std::string name = (prefix + "." + getDisplayName(weight)).str();
  GlobalOp global =
      declare(name, role == Role::Gradient ? getDisplayName(weight) : name, role, getShape(weight));
  require(global.getRole() == role,
          "the generated name \"{}\" collides with another tensor's; rename that tensor", name);
  global.setLike(weight.getSymName());
  global.setLengthAxisAttr(weight.getLengthAxisAttr());
  return global;
}

GlobalOp GlobalTable::getRuntimeScalar(StringRef name) {
  GlobalOp global = layer::getRuntimeScalar(module, name);
  symbols.insert(global);
  return global;
}

GlobalOp GlobalTable::declareHyperparameter(StringRef name, double initial) {
  GlobalOp global = declare(name, name, Role::Hyperparameter);
  global.setInitialAttr(
      DenseElementsAttr::get(cast<ShapedType>(global.getType()), static_cast<float>(initial)));
  return global;
}

SmallVector<Block*> getUpdatingPrograms(ModuleOp module) {
  if (auto update = findProgram(module, ProgramKind::Update)) return {&update.front()};
  SmallVector<Block*> steps;
  for (func::FuncOp program : module.getOps<func::FuncOp>())
    if (hasProgramKind(program, ProgramKind::Step)) steps.push_back(&program.front());
  return steps;
}

}  // namespace onnxc::layer
