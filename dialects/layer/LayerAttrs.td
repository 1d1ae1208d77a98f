// The attributes of the `layer` dialect, through which passes and back ends describe a model.
//
// A discardable attribute is stored under its own name, as in `layer.batch = #layer.batch<size = 4>`,
// and is accessed with `getTypedAttr` and `setTypedAttr`. The verifier rejects any other key.

class Layer_Attr<string name, string keyword, string summaryText, dag fields = (ins)>
    : AttrDef<Layer_Dialect, name> {
  let mnemonic = keyword;
  let summary = summaryText;
  let parameters = fields;
  let assemblyFormat = !if(!empty(fields), ?, "`<` struct(params) `>`");
}

class Layer_ListAttr<string name, string keyword, string summaryText, string element>
    : Layer_Attr<name, keyword, summaryText, (ins OptionalArrayRefParameter<element>:$values)> {
  let assemblyFormat = "`<` (`>`) : ($values^ `>`)?";
}

defvar Layer_OptionalString = OptionalParameter<"::mlir::StringAttr">;
defvar Layer_OptionalInt = DefaultValuedParameter<"int64_t", "0">;
defvar Layer_OptionalBool = DefaultValuedParameter<"bool", "false">;

//===- On a module ----------------------------------------------------------------------------===//

// `isFixed` holds until rebatching if the file, not the user, chose the size.
// `crossBatchNode` describes the node that rules out short batches, if there is one.
def Layer_BatchAttr : Layer_Attr<"Batch", "batch",
    "The rows of every input, target and output; 0 if the model has no batch axis",
    (ins "int64_t":$size, Layer_OptionalBool:$isFixed, Layer_OptionalString:$crossBatchNode)> {
  let genVerifyDecl = 1;
}

def Layer_DistributedAttr : Layer_Attr<"Distributed", "distributed",
    "The batch size over all ranks; `layer.batch` is then the size on one rank",
    (ins "int64_t":$globalBatchSize)>;

def Layer_OptimizerAttr : Layer_Attr<"Optimizer", "optimizer", "The optimizer, as users name it",
    (ins "::mlir::StringAttr":$label)>;

def Layer_AccumulationAttr : Layer_Attr<"Accumulation", "accumulation",
    "The number of steps for each update", (ins "int64_t":$stepCount)>;

def Layer_ObjectiveAttr : Layer_Attr<"Objective", "objective", "The fields of `abi::Objective`",
    (ins "::mlir::StringAttr":$loss, OptionalParameter<"::mlir::FlatSymbolRefAttr">:$target,
         Layer_OptionalInt:$classCount, Layer_OptionalInt:$outputIndex,
         Layer_OptionalString:$crossBatchNode)>;

def Layer_ObjectivesAttr : Layer_ListAttr<"Objectives", "objectives",
    "The losses that the model has programs for", "ObjectiveAttr">;

def Layer_ErrorMessagesAttr : Layer_ListAttr<"ErrorMessages", "error_messages",
    "The message of each run-time error code, from code 1", "::mlir::StringAttr">;

def Layer_NodeShapeAttr : Layer_Attr<"NodeShape", "node_shape", "The output shape of an ONNX node",
    (ins "::mlir::StringAttr":$node, "::mlir::StringAttr":$opType, "::mlir::DenseI64ArrayAttr":$shape)>;

def Layer_NodeShapesAttr : Layer_ListAttr<"NodeShapes", "node_shapes",
    "The nodes that `onnxc inspect` lists", "NodeShapeAttr">;

def Layer_NoPrepackAttr : Layer_Attr<"NoPrepack", "no_prepack",
    "The memory limit leaves no space for prepacked weights">;

//===- On a program ---------------------------------------------------------------------------===//

def Layer_ProgramAttr : Layer_Attr<"Program", "program", "What a function computes, and for which loss",
    (ins EnumParameter<Layer_ProgramKind>:$kind, Layer_OptionalString:$loss)> {
  let assemblyFormat = "`<` $kind (`,` $loss^)? `>`";
  let genVerifyDecl = 1;
}

//===- On a global ----------------------------------------------------------------------------===//

def Layer_StateEntryAttr : Layer_Attr<"StateEntry", "state_entry", "The fields of `abi::StateEntry`",
    (ins "::mlir::StringAttr":$key, "::mlir::DenseI64ArrayAttr":$shape,
         "::mlir::DenseI64ArrayAttr":$offsets, "::mlir::DenseI64ArrayAttr":$layout)> {
  let genVerifyDecl = 1;
}

def Layer_StateEntriesAttr : Layer_ListAttr<"StateEntries", "state_entries",
    "The tensors of a `state_dict` that a weight holds", "StateEntryAttr">;

// `declaredType` is 0 where the file declares none.
def Layer_TensorInfoAttr : Layer_Attr<"TensorInfo", "tensor_info",
    "The attributes of a `layer.global`, which its `kernel.global` keeps for the runtime",
    (ins "::mlir::StringAttr":$label, EnumParameter<Layer_Role>:$role, "::mlir::ShapedType":$type,
         OptionalParameter<"::mlir::FlatSymbolRefAttr">:$like, Layer_OptionalInt:$declaredType,
         OptionalParameter<"::mlir::DenseElementsAttr">:$initial,
         OptionalParameter<"::mlir::DenseI64ArrayAttr">:$fileOffsets,
         Layer_OptionalString:$indexUser, Layer_OptionalInt:$indexLimit,
         DefaultValuedParameter<"Domain", "Domain::Any">:$domain, Layer_OptionalInt:$batchAxis,
         Layer_OptionalInt:$lengthAxis,
         OptionalParameter<"StateEntriesAttr">:$stateEntries, Layer_OptionalBool:$isOptional)> {
  let builders = [AttrBuilder<(ins "::llvm::StringRef":$label, "Role":$role, "::mlir::ShapedType":$type), [{
    return $_get($_ctxt, ::mlir::StringAttr::get($_ctxt, label), role, type, nullptr, 0, nullptr,
                 nullptr, nullptr, 0, Domain::Any, 0, 0, nullptr, false);
  }]>];
}

//===- On a value, for fusion -----------------------------------------------------------------===//

def Layer_MaterializeAttr : Layer_Attr<"Materialize", "materialize",
    "The value is stored where it is defined, however cheap it is to recompute">;

// A `reduce` with this attribute is of a `mul` along its last axis, and becomes a `kernel.contract`.
def Layer_InlineAttr : Layer_Attr<"Inline", "inline", "The value is never stored">;

def Layer_RecomputeAttr : Layer_Attr<"Recompute", "recompute",
    "The backward pass computes the value again, instead of keeping it">;

// It marks a `reduce` of inlined values along the last axis: [batch..., rows, columns] to a statistic
// of each row, or [batch..., rows, headSize, columns] to a matmul's result. Those with one `id` share
// a nest, with the loops [batch..., rows, headSize] and [columns, headSize]; see `kernel.nest` for the
// band. A forward kernel computes the row maximum, and its other values scale as exp(scores − maximum).
def Layer_AttentionKernelAttr : Layer_Attr<"AttentionKernel", "attention_kernel",
    "The fused attention kernel that computes a reduction",
    (ins "int64_t":$id, "int64_t":$batchRank, "int64_t":$headSize, "int64_t":$bandLow,
         "int64_t":$bandHigh, "bool":$isForward)>;

//===- In a location --------------------------------------------------------------------------===//

def Layer_BackwardAttr : Layer_Attr<"Backward", "backward", "See `getBackwardLocation`">;
