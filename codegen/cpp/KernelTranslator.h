// Turns one scheduled kernel into C++, through EmitC.
#pragma once

#include "dialects/Support.h"

namespace onnxc::cpp {

/// The C++ name of a scalar's or a vector's type. Full vectors have the aliases below.
std::string getCppTypeName(Type type, int64_t lanes);
std::string emitVectorAliases(int64_t lanes);

/// Whether `op` is missing from Vec.h, so that the source must define its polynomial expansion.
bool isPolynomial(Operation* op);

/// The braces and the statements of `function`, which may hold what `kernel-to-cpu` emits. `names`
/// gives the text for the values that are its parameters.
std::string emitFunctionBody(func::FuncOp function, const DenseMap<Value, std::string>& names,
                             int64_t lanes);

}  // namespace onnxc::cpp
