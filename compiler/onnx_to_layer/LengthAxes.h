// Decides whether data may be shorter than --dim, and along which axis of each input and output.
#pragma once

#include "compiler/onnx_to_layer/InputShapes.h"

namespace onnxc::lower {

/// Sets `length_axis` on the globals of the lowered `graph`, and declares the runtime scalar
/// "length" if an output has one. Does nothing unless zero padding reads as masked tokens.
void assignLengthAxes(ModuleOp module, Block& graph, const InputShapes& inputShapes);

}  // namespace onnxc::lower
