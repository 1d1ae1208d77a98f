// The parts of MLIR and LLVM that all of the compiler uses, visible in its namespace.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/SmallString.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Error.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace onnxc {

using namespace mlir;
using llvm::all_of, llvm::any_of, llvm::append_range, llvm::count_if, llvm::divideCeilSigned,
    llvm::drop_begin, llvm::enumerate, llvm::filter_to_vector, llvm::find_if, llvm::is_contained,
    llvm::make_early_inc_range, llvm::make_first_range, llvm::make_pointer_range,
    llvm::make_second_range, llvm::map_to_vector, llvm::none_of, llvm::seq, llvm::to_vector,
    llvm::zip;

}  // namespace onnxc
