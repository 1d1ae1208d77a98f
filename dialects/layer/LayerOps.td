// The `layer` dialect: a network's mathematics, on static tensors with no implicit broadcasting.

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Layer_Dialect : Dialect {
  let name = "layer";
  let cppNamespace = "::onnxc::layer";
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
}

def Layer_Tensor : StaticShapeTensorOf<[F32, I64, I1]>;

// As `I64Attr`, whose accessor is unsigned.
def Layer_Int : TypedSignlessIntegerAttrBase<I64, "int64_t", "64-bit signless integer attribute"> {
  let convertFromStorage = "$_self.getInt()";
}

class Layer_Enum<string name, list<string> cases>
    : I32EnumAttr<name, name, !foreach(i, !range(cases), I32EnumAttrCase<cases[i], i, !tolower(cases[i])>)> {
  let cppNamespace = "::onnxc::layer";
}

def Layer_Role : Layer_Enum<"Role", [
  "Input", "Target", "Output", "Parameter", "Frozen", "Statistic", "OptimizerState",
  "Hyperparameter", "Gradient", "Constant", "Runtime"
]>;

// Max and Min propagate NaN. Integer Div and Rem truncate, and give 0 for a divisor of 0.
// Round goes to even. ShiftRight is logical. Cast to i1 means "is not zero". Hash is the finalizer
// of SplitMix64.
def Layer_Map : Layer_Enum<"Map", [
  "Neg", "Abs", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Tanh", "Sigmoid", "Erf", "Sin", "Cos",
  "Floor", "Round", "Relu", "Hash", "Cast",
  "Add", "Sub", "Mul", "Div", "Rem", "Max", "Min", "And", "Or", "Xor", "ShiftLeft", "ShiftRight",
  "Equal", "NotEqual", "Less", "LessEqual",
  "Select"
]>;

def Layer_Combiner : Layer_Enum<"Combiner", ["Add", "Mul", "Max", "Min", "Replace"]>;
def Layer_ConvRole : Layer_Enum<"ConvRole", ["Forward", "InputGradient", "WeightGradient"]>;
def Layer_Domain : Layer_Enum<"Domain", ["Any", "Labels", "Probabilities", "Weights"]>;

// `Train` is the forward pass in training mode, from which `layer-add-loss` derives the next three.
def Layer_ProgramKind : Layer_Enum<"ProgramKind", [
  "Predict", "PredictRow", "Decode", "Prepare", "Train", "Evaluate", "Gradients", "Step",
  "Forward", "Backward", "Update"
]>;

include "dialects/layer/LayerAttrs.td"

//===- The module's interface -----------------------------------------------------------------===//

def Layer_GlobalOp : Op<Layer_Dialect, "global", [Symbol]> {
  let summary = "A tensor that outlives a program and that the runtime can see";
  let description = [{
    `like` names a global of the same shape whose memory layout this one shares. Patterns match
    `aliases` as well as the name. A weight with a `lora_rank` changes only through its adapter.
    The other attributes become the fields of `abi::Tensor`, where `label` is the name.
  }];
  let arguments = (ins
    SymbolNameAttr:$sym_name, Layer_Role:$role, TypeAttrOf<Layer_Tensor>:$type,
    OptionalAttr<FlatSymbolRefAttr>:$like, OptionalAttr<StrAttr>:$label,
    OptionalAttr<Layer_Int>:$declared_type, OptionalAttr<ElementsAttr>:$initial,
    OptionalAttr<DenseI64ArrayAttr>:$file_offsets,
    OptionalAttr<StrAttr>:$index_user, OptionalAttr<Layer_Int>:$index_limit,
    DefaultValuedOptionalAttr<Layer_Domain, "Domain::Any">:$domain,
    DefaultValuedOptionalAttr<Layer_Int, "0">:$batch_axis,
    DefaultValuedOptionalAttr<Layer_Int, "0">:$length_axis,
    OptionalAttr<Layer_StateEntriesAttr>:$state_entries, UnitAttr:$is_optional,
    OptionalAttr<StrArrayAttr>:$aliases, OptionalAttr<Layer_Int>:$lora_rank);
  let assemblyFormat = "$role $sym_name attr-dict `:` $type";
  let hasVerifier = 1;
  let extraClassDeclaration = "TensorInfoAttr getInfo();";
}

def Layer_ReadOp : Op<Layer_Dialect, "read", [Pure]> {
  let summary = "The value that a global had when the program started";
  let arguments = (ins FlatSymbolRefAttr:$global);
  let results = (outs Layer_Tensor:$result);
  let assemblyFormat = "$global attr-dict `:` type($result)";
}

def Layer_WriteOp : Op<Layer_Dialect, "write"> {
  let summary = "The value that a global has when the program ends";
  let description = [{
    With a `condition`, the global is a scalar that the program has already written. `value`
    replaces that result if any element of the condition is true. This needs no reduction, so it
    fuses into the kernel that computes the condition.

    `finite_with_state` marks a weight that is finite wherever its new optimizer state is. Checking
    only the state keeps the check from waiting for a square root and a division.
  }];
  let arguments = (ins FlatSymbolRefAttr:$global, Layer_Tensor:$value,
                       Optional<Layer_Tensor>:$condition, UnitAttr:$finite_with_state);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$global, "::mlir::Value":$value), [{
    build($_builder, $_state, global, value, ::mlir::Value(), false);
  }]>];
  let assemblyFormat =
      "$global `,` $value attr-dict `:` type($value) (`if` $condition^ `:` type($condition))?";
}

//===- Values ---------------------------------------------------------------------------------===//

class Layer_Op<string mnemonic, string summaryText, dag operands, string format, list<Trait> traits = []>
    : Op<Layer_Dialect, mnemonic, !listconcat([Pure], traits)> {
  let summary = summaryText;
  let arguments = operands;
  let results = (outs Layer_Tensor:$result);
  let assemblyFormat = format # " attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
  let extraClassDefinition = "::mlir::LogicalResult $cppClass::verify() { return verifyShapes(*this); }";
}

def Layer_ConstantOp
    : Op<Layer_Dialect, "constant", [Pure, ConstantLike, AllTypesMatch<["value", "result"]>]> {
  let arguments = (ins ElementsAttr:$value);
  let results = (outs Layer_Tensor:$result);
  let assemblyFormat = "attr-dict $value";
  let hasFolder = 1;
}

def Layer_IotaOp : Layer_Op<"iota", "Each element's index along an axis",
  (ins Layer_Int:$axis), "`axis` $axis">;

// Fusion never stores it, so that `kernel-infer-bounds` finds the comparison in each nest.
def Layer_PrefixMaskOp : Layer_Op<"prefix_mask", "result[a..., i] = i < counts[a...]",
  (ins Layer_Tensor:$counts), "$counts">;

def Layer_MapOp : Layer_Op<"map", "A scalar function of operands of one shape",
  (ins Layer_Map:$kind, Variadic<Layer_Tensor>:$inputs), "$kind $inputs">;

//===- Views: they move or repeat elements, and cost nothing once fused -----------------------===//

def Layer_ReshapeOp : Layer_Op<"reshape", "The same elements in row-major order",
  (ins Layer_Tensor:$input), "$input">;

def Layer_TransposeOp : Layer_Op<"transpose", "Result axis i is input axis permutation[i]",
  (ins Layer_Tensor:$input, DenseI64ArrayAttr:$permutation), "$input $permutation">;

def Layer_BroadcastOp : Layer_Op<"broadcast", "Repeats the input along the new result axes `axes`",
  (ins Layer_Tensor:$input, DenseI64ArrayAttr:$axes), "$input `along` $axes">;

def Layer_ReverseOp : Layer_Op<"reverse", "Reverses the order along `axes`",
  (ins Layer_Tensor:$input, DenseI64ArrayAttr:$axes), "$input `along` $axes">;

def Layer_SliceOp : Layer_Op<"slice", "result[i] = input[starts + i * steps], with positive steps",
  (ins Layer_Tensor:$input, DenseI64ArrayAttr:$starts, DenseI64ArrayAttr:$steps),
  "$input `from` $starts `by` $steps">;

def Layer_PadOp : Layer_Op<"pad", "result[starts + i * steps] = input[i], and scalar `fill` elsewhere",
  (ins Layer_Tensor:$input, Layer_Tensor:$fill, DenseI64ArrayAttr:$starts, DenseI64ArrayAttr:$steps),
  "$input `with` $fill `from` $starts `by` $steps">;

def Layer_ConcatOp : Layer_Op<"concat", "Joins the inputs along an axis",
  (ins Variadic<Layer_Tensor>:$inputs, Layer_Int:$axis), "$inputs `axis` $axis">;

// There is no pooling op: a pool is a `reduce` of this view, and gets its gradient from both.
def Layer_UnfoldOp : Layer_Op<"unfold",
  "Sliding windows over the last axes: result[b..., o..., k...] = input[b..., o * strides + k * dilations]",
  (ins Layer_Tensor:$input, DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations),
  "$input `strides` $strides `dilations` $dilations">;

def Layer_GatherOp : Layer_Op<"gather",
  "result[a..., i..., b...] = input[a..., indices[i...], b...], with indices clamped to the axis",
  (ins Layer_Tensor:$input, Layer_Tensor:$indices, Layer_Int:$axis), "$input `[` $indices `]` `axis` $axis">;

//===- Ops that combine elements --------------------------------------------------------------===//

def Layer_ReduceOp : Layer_Op<"reduce", "Combines along `axes`, which the result drops",
  (ins Layer_Combiner:$combiner, Layer_Tensor:$input, DenseI64ArrayAttr:$axes),
  "$combiner $input `along` $axes">;

def Layer_FoldOp : Layer_Op<"fold", "The transpose of `unfold`: adds each window back at its offset",
  (ins Layer_Tensor:$input, DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations),
  "$input `strides` $strides `dilations` $dilations">;

def Layer_ScatterOp : Layer_Op<"scatter",
  "Combines `updates`, in order, into the elements of `input` that `gather` would read",
  (ins Layer_Combiner:$combiner, Layer_Tensor:$input, Layer_Tensor:$indices, Layer_Tensor:$updates,
       Layer_Int:$axis),
  "$combiner $updates `into` $input `[` $indices `]` `axis` $axis">;

def Layer_MatMulOp : Layer_Op<"matmul", "[b..., m, k] by [b..., k, n]",
  (ins Layer_Tensor:$lhs, Layer_Tensor:$rhs), "$lhs `,` $rhs">;

// With x [n, g * c, i...] and w [g * f, c, k...], and x taken as zero outside its bounds:
//   y[n, g * f, o] = sum over c, k of x[n, g * c, o * strides + k * dilations - pads] * w[g * f, c, k]
// The operands are (x, w) for y, (dy, w) for dx, and (x, dy) for dw. `pads` holds the leading pads
// only, which may be negative; the shapes imply the trailing ones.
def Layer_ConvOp : Layer_Op<"conv", "A grouped convolution or one of its two transposes",
  (ins Layer_ConvRole:$role, Layer_Tensor:$lhs, Layer_Tensor:$rhs, DenseI64ArrayAttr:$strides,
       DenseI64ArrayAttr:$dilations, DenseI64ArrayAttr:$pads, Layer_Int:$groups),
  "$role $lhs `,` $rhs">;

// Ops that differ only in `result_index` are one call, so an unused result is simply absent.
def Layer_CustomOp : Layer_Op<"custom", "One of the results of a function that the user links in",
  (ins StrAttr:$callee, Variadic<Layer_Tensor>:$inputs, DictionaryAttr:$op_attributes,
       Layer_Int:$result_index, Layer_Int:$result_count),
  "$callee `(` $inputs `)` $op_attributes `result` $result_index `of` $result_count">;

//===- Ops that only the front end sees: `layer-decompose` leaves none of them ----------------===//

def Layer_SoftmaxOp : Layer_Op<"softmax", "exp(x) over its sum along an axis, or the logarithm of that",
  (ins Layer_Tensor:$input, Layer_Int:$axis, UnitAttr:$log), "$input `axis` $axis">;

// With a proxy this is a custom gradient: the proxy is a cheap or safe expression that has the
// right derivative. Its value is never computed.
def Layer_DetachOp : Layer_Op<"detach", "The input's value, with the gradient of `proxy` or none",
  (ins Layer_Tensor:$input, Optional<Layer_Tensor>:$proxy), "$input (`proxy` $proxy^)?">;

// A gather's gradient is a scatter, but this op's is another gather.
def Layer_PermuteOp : Layer_Op<"permute",
  "result[i, b...] = input[indices[i], b...], whose gradient is permuted by `inverse`",
  (ins Layer_Tensor:$input, Layer_Tensor:$indices, Layer_Tensor:$inverse),
  "$input `[` $indices `]` `inverse` $inverse">;

// A constant, except on the batch axis, where it depends on the number of valid rows.
def Layer_ExtentOp : Layer_Op<"extent", "The size of an axis, as an i64 scalar",
  (ins Layer_Tensor:$input, Layer_Int:$axis), "$input `axis` $axis">;

// The result is batched if `sizes` depend on the batch size, as in arange(len(x)).
def Layer_TieShapeOp : Layer_Op<"tie_shape", "The input, whose shape was computed from `sizes`",
  (ins Layer_Tensor:$input, Layer_Tensor:$sizes), "$input `by` $sizes">;

def Layer_BatchSumOp : Layer_Op<"batch_sum",
  "The input, summed over the rows if a graph written for one row is given several",
  (ins Layer_Tensor:$input), "$input">;

// The samples differ between rows if `like` is batched. In a distributed model,
// `layer-resolve-batch` replaces that operand by `per_row`: each rank samples its own rows.
def Layer_RandomOp : Layer_Op<"random", "Uniform samples from (0, 1), keyed by seed, step and stream",
  (ins Optional<Layer_Tensor>:$like, Layer_Int:$stream, UnitAttr:$per_row),
  "`stream` $stream (`like` $like^)?">;

def Layer_CheckOp : Layer_Op<"check", "The indices, with a run-time error for any outside [-limit, limit)",
  (ins Layer_Tensor:$indices, Layer_Int:$limit), "$indices `limit` $limit">;
