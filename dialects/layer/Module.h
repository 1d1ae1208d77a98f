// Helpers for whole modules of `layer` ops: their globals, programs and dead code.
#pragma once

#include "dialects/layer/Layer.h"

namespace onnxc::layer {

/// Whether `name` equals `pattern`, or matches it as a shell glob.
bool matchesPattern(const std::string& pattern, const std::string& name);

int64_t getBatchSize(ModuleOp module);

/// Adds a global after the others. Users see `label`; `symbol` must be unique.
GlobalOp declareGlobal(ModuleOp module, const Twine& symbol, StringRef label, Role role,
                       ShapeRef shape, Element element = Element::F32);

/// The scalar that the programs and the runtime share under this name, declared on first use.
GlobalOp getRuntimeScalar(ModuleOp module, StringRef name);

inline StringRef getDisplayName(GlobalOp global) {
  return global.getLabel().value_or(global.getSymName());
}
inline ShapeRef getShape(GlobalOp global) { return cast<ShapedType>(global.getType()).getShape(); }

/// The write of a global in a program, or null.
WriteOp findWrite(Block& program, StringRef symbol);

/// Sets the kind of `program`, and its symbol name: `KIND`, or `KIND.LOSS`.
void setProgramKind(func::FuncOp program, ProgramKind kind, StringRef loss = {});
/// Appends an empty program to the module.
func::FuncOp addProgram(ModuleOp module, ProgramKind kind);
bool hasProgramKind(func::FuncOp function, ArrayRef<ProgramKind> kinds);
/// The program of this kind for `loss`, or for any loss if that is empty. Null if there is none.
func::FuncOp findProgram(ModuleOp module, ProgramKind kind, StringRef loss = {});

/// A named location for ops of the backward pass or of the update.
Location getBackwardLocation(MLIRContext* context, const Twine& name);
bool isBackwardLocation(Location loc);

/// Erases the unused pure ops under `root`.
void eraseDeadOps(Operation* root);

}  // namespace onnxc::layer
