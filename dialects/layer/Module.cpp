// Declares and finds globals and programs, and removes dead code.
#include "dialects/layer/Module.h"

#include <fnmatch.h>

#include "mlir/IR/Iterators.h"

namespace onnxc::layer {

bool matchesPattern(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

int64_t getBatchSize(ModuleOp module) {
  auto batch = getTypedAttr<BatchAttr>(module);
  return batch ? batch.getSize() : 0;
}

GlobalOp declareGlobal(ModuleOp module, const Twine& symbol, StringRef label, Role role,
                       ShapeRef shape, Element element) {
  Block* body = module.getBody();
  auto insertionPoint = body->end();
  while (insertionPoint != body->begin() && !isa<GlobalOp>(*std::prev(insertionPoint)))
    --insertionPoint;
  OpBuilder builder(body, insertionPoint);
  StringAttr name = builder.getStringAttr(symbol);
  GlobalOp::Properties properties;
  properties.sym_name = name;
  properties.role = RoleAttr::get(module.getContext(), role);
  properties.type = TypeAttr::get(getTensorType(module.getContext(), shape, element));
  if (name != label) properties.label = builder.getStringAttr(label);
  return builder.create<GlobalOp>(module.getLoc(), TypeRange(), ValueRange(), properties);
}

GlobalOp getRuntimeScalar(ModuleOp module, StringRef name) {
  if (auto existing = module.lookupSymbol<GlobalOp>(name)) return existing;
  bool isFloat = is_contained({"loss", "loss_weight", "correct", "counted"}, name);
  return declareGlobal(module, name, name, Role::Runtime, {},
                       isFloat ? Element::F32 : Element::I64);
}

WriteOp findWrite(Block& program, StringRef symbol) {
  for (WriteOp write : program.getOps<WriteOp>())
    if (write.getGlobal() == symbol) return write;
  return {};
}

void setProgramKind(func::FuncOp program, ProgramKind kind, StringRef loss) {
  StringRef name = kind == ProgramKind::PredictRow ? "predict.row" : stringifyProgramKind(kind);
  program.setName((name + (loss.empty() ? "" : ".") + loss).str());
  setTypedAttr<ProgramAttr>(program, kind,
                            loss.empty() ? nullptr : StringAttr::get(program.getContext(), loss));
}

func::FuncOp addProgram(ModuleOp module, ProgramKind kind) {
  auto ops = OpBuilder::atBlockEnd(module.getBody());
  auto program = ops.create<func::FuncOp>(module.getLoc(), "", ops.getFunctionType({}, {}));
  setProgramKind(program, kind);
  OpBuilder::atBlockEnd(program.addEntryBlock()).create<func::ReturnOp>(module.getLoc());
  return program;
}

bool hasProgramKind(func::FuncOp function, ArrayRef<ProgramKind> kinds) {
  auto program = getTypedAttr<ProgramAttr>(function);
  return program && is_contained(kinds, program.getKind());
}

func::FuncOp findProgram(ModuleOp module, ProgramKind kind, StringRef loss) {
  for (func::FuncOp function : module.getOps<func::FuncOp>())
    if (hasProgramKind(function, kind) &&
        (loss.empty() || getTypedAttr<ProgramAttr>(function).getLoss() == loss))
      return function;
  return {};
}

Location getBackwardLocation(MLIRContext* context, const Twine& name) {
  Location unknown = UnknownLoc::get(context);  // Translation to LLVM needs one location to fuse.
  return NameLoc::get(StringAttr::get(context, name),
                      FusedLoc::get(context, unknown, BackwardAttr::get(context)));
}

bool isBackwardLocation(Location loc) {
  auto named = dyn_cast<NameLoc>(loc);
  return named && isa<FusedLocWith<BackwardAttr>>(named.getChildLoc());
}

void eraseDeadOps(Operation* root) {
  root->walk<WalkOrder::PostOrder, ReverseIterator>([](Operation* op) {
    if (op->getNumResults() > 0 && isOpTriviallyDead(op)) op->erase();
  });
}

}  // namespace onnxc::layer
