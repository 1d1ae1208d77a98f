// The `onnx` dialect: a model's graph as the file stores it, before shape inference.

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Onnx_Dialect : Dialect {
  let name = "onnx";
  let cppNamespace = "::onnxc::onnx";
  let useDefaultTypePrinterParser = 1;
}

// A tensor, sequence or optional. Lowering infers which, and the shape.
def Onnx_Value : DialectType<Onnx_Dialect, CPred<"::llvm::isa<::onnxc::onnx::ValueType>($_self)">>,
                 BuildableType<"$_builder.getType<::onnxc::onnx::ValueType>()">;

// Numbered as `TensorProto.DataType`.
defvar dataTypes = [
  "Undefined", "Float", "UInt8", "Int8", "UInt16", "Int16", "Int32", "Int64", "String", "Bool",
  "Float16", "Double", "UInt32", "UInt64", "Complex64", "Complex128", "BFloat16", "Float8E4M3FN",
  "Float8E4M3FNUZ", "Float8E5M2", "Float8E5M2FNUZ", "UInt4", "Int4", "Float4E2M1", "Float8E8M0",
  "UInt2", "Int2"
];
def Onnx_DataType : I32EnumAttr<"DataType", "an element type",
    !foreach(i, !range(dataTypes), I32EnumAttrCase<dataTypes[i], i, !tolower(dataTypes[i])>)> {
  let cppNamespace = "::onnxc::onnx";
}

class Onnx_ValueOp<string mnemonic, string summaryText, dag operands, string format, list<Trait> traits>
    : Op<Onnx_Dialect, mnemonic, traits> {
  let summary = summaryText;
  let arguments = operands;
  let results = (outs Onnx_Value:$result);
  let assemblyFormat = format # " attr-dict";
}

// A dimension is a size, or the name of a symbolic one.
def Onnx_InputOp : Onnx_ValueOp<"input", "An input of the model",
  (ins StrAttr:$label, Onnx_DataType:$data_type, ArrayAttr:$dims), "$label $data_type $dims", []>;

def Onnx_WeightOp : Onnx_ValueOp<"weight", "An initializer that a `layer.global` holds",
  (ins FlatSymbolRefAttr:$global), "$global", [Pure]>;

def Onnx_AbsentOp : Onnx_ValueOp<"absent", "An optional input that is omitted", (ins), "", [Pure]>;

def Onnx_InvalidOp : Onnx_ValueOp<"invalid", "The result of a node with a reported error", (ins), "", [Pure]>;

def Onnx_DetachOp : Onnx_ValueOp<"detach", "A tensor that no gradient passes through",
  (ins Onnx_Value:$input), "$input", [Pure]>;

def Onnx_ModeOp : Onnx_ValueOp<"mode", "One value in training mode, and another in inference mode",
  (ins Onnx_Value:$training, Onnx_Value:$inference), "$training `,` $inference", [Pure]>;

def Onnx_UpdateOp : Op<Onnx_Dialect, "update"> {
  let summary = "The value that a training step assigns to a buffer";
  let arguments = (ins FlatSymbolRefAttr:$global, Onnx_Value:$value);
  let assemblyFormat = "$global `=` $value attr-dict";
}

def Onnx_OutputOp : Op<Onnx_Dialect, "output"> {
  let summary = "An output of the model, with the dimensions that the file declares";
  let arguments = (ins StrAttr:$label, Onnx_Value:$value, ArrayAttr:$dims);
  let assemblyFormat = "$label `=` $value $dims attr-dict";
}

// There is no op per operator: it would cost hundreds of generated lines each, and lowering is
// their only reader.
def Onnx_NodeOp : Op<Onnx_Dialect, "node", [Pure, SingleBlock]> {
  let summary = "Any operator, with the defaults of its attributes filled in";
  let description = [{
    `version` is the opset in which the operator last changed. A graph attribute holds the index of
    its region. A tensor attribute `a` holds `layer` elements, and `a_type` its own element type.
    A custom operator has no shape inference, so `declared_*` hold its output type from the file.
  }];
  let arguments = (ins StrAttr:$kind, I64Attr:$version, Variadic<Onnx_Value>:$inputs,
                       DictionaryAttr:$op_attributes, OptionalAttr<ArrayAttr>:$declared_dims,
                       OptionalAttr<Onnx_DataType>:$declared_type);
  let results = (outs Variadic<Onnx_Value>:$outputs);
  let regions = (region VariadicRegion<SizedRegion<1>>:$graphs);
  let assemblyFormat =
      "$kind `version` $version `(` $inputs `)` $op_attributes attr-dict-with-keyword `:` type($outputs) $graphs";
}

def Onnx_YieldOp : Op<Onnx_Dialect, "yield", [Pure, Terminator, HasParent<"NodeOp">]> {
  let summary = "The outputs of a subgraph";
  let arguments = (ins Variadic<Onnx_Value>:$values);
  let assemblyFormat = "$values attr-dict";
}
