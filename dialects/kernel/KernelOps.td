// The `kernel` dialect: loop nests of scalar arithmetic over buffers, and the launches they become.

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Kernel_Dialect : Dialect {
  let name = "kernel";
  let cppNamespace = "::onnxc::kernel";
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let dependentDialects = ["::onnxc::layer::LayerDialect"];
}

class Kernel_Op<string mnemonic, list<Trait> traits = []> : Op<Kernel_Dialect, mnemonic, traits>;

def Kernel_Buffer : StaticShapeMemRefOf<[F32, BF16, I64, I32, I8]>;

def Kernel_Combiner : I32EnumAttr<"Combiner", "the operation of a reduction", [
  I32EnumAttrCase<"Add", 0, "add">, I32EnumAttrCase<"Mul", 1, "mul">,
  I32EnumAttrCase<"Max", 2, "max">, I32EnumAttrCase<"Min", 3, "min">,
  I32EnumAttrCase<"Replace", 4, "replace">
]> {
  let cppNamespace = "::onnxc::kernel";
}

class Kernel_Attr<string name, string keyword> : AttrDef<Kernel_Dialect, name> {
  let mnemonic = keyword;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Kernel_GpuImageAttr : Kernel_Attr<"GpuImage", "gpu_image"> {
  let summary = "The fields of `abi::GpuImage`";
  let parameters = (ins "::mlir::StringAttr":$ptx, "int64_t":$sharedBytes);
}

def Kernel_GpuKernelAttr : Kernel_Attr<"GpuKernel", "gpu_kernel"> {
  let summary = "The fields of `abi::GpuKernel`";
  let parameters = (ins "::mlir::StringAttr":$symbol, OptionalParameter<"GpuImageAttr">:$portable,
                        OptionalParameter<"GpuImageAttr">:$hopper);
}

// A discardable attribute is accessed with `layer::getTypedAttr` and `layer::setTypedAttr`.

def Kernel_ArenaInfoAttr : Kernel_Attr<"ArenaInfo", "arena"> {
  let summary = "On a planned module: its globals, then its temporaries, then one thread's buffers";
  let parameters = (ins "int64_t":$bytes, "int64_t":$scratchOffset, "int64_t":$privateOffset);
  let genVerifyDecl = 1;
}

def Kernel_CpuTargetAttr : Kernel_Attr<"CpuTarget", "cpu_target"> {
  let summary = "On a module: the CPU that it is compiled for, and the features that it needs";
  let parameters = (ins "::mlir::StringAttr":$cpu,
                        OptionalArrayRefParameter<"::mlir::StringAttr">:$features);
  let assemblyFormat = "`<` $cpu (`,` $features^)? `>`";
}

def Kernel_GpuTargetAttr : Kernel_Attr<"GpuTarget", "gpu_target"> {
  let summary = "On a module: the minimum compute capability, and the compiled kernels";
  let parameters = (ins "int64_t":$capability, OptionalArrayRefParameter<"GpuKernelAttr">:$kernels);
  let assemblyFormat = "`<` $capability (`,` $kernels^)? `>`";
}

def Kernel_GpuResourcesAttr : Kernel_Attr<"GpuResources", "gpu_resources"> {
  let summary = "On a GPU kernel's function: what one thread block needs";
  let parameters = (ins "int64_t":$sharedBytes, "int64_t":$minBlocksPerSm, "bool":$needsHopper);
}

def Kernel_LaunchPartAttr : Kernel_Attr<"LaunchPart", "launch_part"> {
  let parameters = (ins "::mlir::StringAttr":$label, "::mlir::DenseI64ArrayAttr":$offsets);
}

def Kernel_LaunchPartsAttr : Kernel_Attr<"LaunchParts", "launch_parts"> {
  let summary = "On a GPU launch that runs several nests: the label and buffer offsets of each";
  let parameters = (ins ArrayRefParameter<"LaunchPartAttr">:$parts);
  let assemblyFormat = "`<` $parts `>`";
}

def Kernel_TensorInfo : Attr<CPred<"::llvm::isa<::onnxc::layer::TensorInfoAttr>($_self)">, "tensor info"> {
  let storageType = "::onnxc::layer::TensorInfoAttr";
  let returnType = storageType;
  let convertFromStorage = "$_self";
}

//===- Memory -----------------------------------------------------------------------------------===//

def Kernel_GlobalOp : Kernel_Op<"global", [Symbol]> {
  let summary = "A buffer that outlives a program";
  let description = [{
    `layout` holds the size and stride of each layout dimension in turn, and `offset` is in bytes
    from the start of the arena.
  }];
  let arguments = (ins
    SymbolNameAttr:$sym_name, TypeAttrOf<Kernel_Buffer>:$type, Kernel_TensorInfo:$info,
    OptionalAttr<DenseI64ArrayAttr>:$layout, OptionalAttr<I64Attr>:$offset);
  let assemblyFormat =
      "$sym_name (`layout` $layout^)? (`at` $offset^)? `:` $type qualified($info) attr-dict";
}

def Kernel_BufferOp : Kernel_Op<"buffer"> {
  let summary = "A global's memory, or else a temporary that lives from its first use to its last";
  let arguments = (ins OptionalAttr<FlatSymbolRefAttr>:$global, OptionalAttr<I64Attr>:$offset);
  let results = (outs Kernel_Buffer:$result);
  let assemblyFormat = "($global^)? (`at` $offset^)? attr-dict `:` type($result)";
}

//===- Loop nests -------------------------------------------------------------------------------===//

def Kernel_NestOp : Kernel_Op<"nest", [SingleBlock, NoTerminator, NoRegionArguments]> {
  let summary = "Straight-line scalar code at every point of a box of loops";
  let description = [{
    The loops are d0, d1, ...: first the `parallel` ones, whose points are independent, then the
    `serial` ones. An op runs inside just the loops that it depends on, and a `reduce` ends the
    dependence on the serial ones. Maps, reductions, contractions with their epilogues, softmax and
    scatter are all this one op; the target chooses how to tile, vectorize and thread it.

    A point's loads see memory as it was before that point's stores. A nest that `overlaps` may run
    concurrently with the one before it. In a `batch_tile`, the loop `sliced` counts the slices.

    On a GPU, the loops `block_loops` count the thread blocks, if it is given; an empty list means
    one block. A nest that `continues` runs in the blocks of the nest before it, after a barrier.
    With `band = [rows, columns, low, high]`, an attention nest of that many rows and columns gets
    no contribution from a point unless low ≤ column − row ≤ high.
  }];
  let arguments = (ins DenseI64ArrayAttr:$parallel, DenseI64ArrayAttr:$serial, UnitAttr:$overlaps,
                       OptionalAttr<I64Attr>:$sliced, OptionalAttr<DenseI64ArrayAttr>:$block_loops,
                       UnitAttr:$continues, OptionalAttr<DenseI64ArrayAttr>:$band);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = 
      "(`overlaps` $overlaps^)? `parallel` $parallel `serial` $serial attr-dict-with-keyword $region";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The extents of all loops.
    llvm::SmallVector<int64_t> getExtents();
  }];
}

def Kernel_BatchTileOp : Kernel_Op<"batch_tile", [SingleBlock, NoTerminator, NoRegionArguments]> {
  let summary = "Nests or launches that run in order on each slice of the batch, independently";
  let description = [{
    A buffer in memory space 1 is private: it holds one slice, and each thread has its own.
  }];
  let arguments = (ins I64Attr:$slices);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$slices attr-dict-with-keyword $region";
}

// The ops whose `map` gives indices in terms of the loops and of the i64 operands `symbols`.
class Kernel_IndexedOp<string mnemonic, list<Trait> traits = []>
    : Kernel_Op<mnemonic, !listconcat(traits, [HasParent<"NestOp">])> {
  dag indices = (ins AffineMapAttr:$map, Variadic<I64>:$symbols);
  string indicesFormat = "`` custom<Indices>($map, $symbols)";
  let hasVerifier = 1;
}

// bfloat16 is only a storage type: a load extends it to f32, and a store rounds to it.
class Kernel_IsElement<string value> : TypesMatchWith<"is an element of the buffer", "buffer", value,
  "::onnxc::kernel::getValueType($_self)">;

def Kernel_IndexOp : Kernel_IndexedOp<"index", [Pure]> {
  let summary = "An index as a number";
  let arguments = indices;
  let results = (outs AnyTypeOf<[I32, I64]>:$result);
  let assemblyFormat = indicesFormat # "attr-dict `:` type($result)";
}

def Kernel_LoadOp : Kernel_IndexedOp<"load", [Kernel_IsElement<"result">]> {
  let summary = "Reads an element; a `speculative` load gives any value where it is out of bounds";
  let arguments = !con((ins Arg<Kernel_Buffer, "", [MemRead]>:$buffer), indices,
                       (ins UnitAttr:$speculative));
  let results = (outs AnyType:$result);
  let assemblyFormat =
      "(`speculative` $speculative^)? $buffer" # indicesFormat # "attr-dict `:` type($buffer)";
}

def Kernel_StoreOp
    : Kernel_IndexedOp<"store", [Kernel_IsElement<"value">, AttrSizedOperandSegments]> {
  let summary = "Writes an element, or with a `combiner` updates it, in the serial loops' order";
  let description = [{
    With a `condition`, the address and the value depend on no loop, and the store happens if the
    condition holds at any point. Concurrent stores of one value need no order and no atomics.
  }];
  let arguments = !con((ins Arg<Kernel_Buffer, "", [MemWrite]>:$buffer, AnyType:$value), indices,
                       (ins OptionalAttr<Kernel_Combiner>:$combiner, Optional<I1>:$condition));
  let builders = [OpBuilder<(ins "::mlir::Value":$buffer, "::mlir::Value":$value,
                                 "::mlir::AffineMap":$map, "::mlir::ValueRange":$symbols,
                                 "CombinerAttr":$combiner), [{
    build($_builder, $_state, buffer, value, map, symbols, combiner, ::mlir::Value());
  }]>];
  let assemblyFormat = "($combiner^)? $value `,` $buffer" # indicesFormat #
      "(`if` $condition^)? attr-dict `:` type($buffer)";
}

def Kernel_BoundOp : Kernel_IndexedOp<"bound"> {
  let summary = "Lets a nest skip the points whose index is not below a run-time `count`";
  let description = [{
    What those points would store is never read. With `masks`, the bound is also mandatory for the
    nest's reductions and combining stores, to which those points must contribute nothing.
  }];
  let arguments = !con(indices, (ins I64:$count, UnitAttr:$masks));
  let assemblyFormat = "(`masks` $masks^)? " # indicesFormat # "`below` $count attr-dict";
}

def Kernel_ReduceOp : Kernel_Op<"reduce", [Pure, SameOperandsAndResultType, HasParent<"NestOp">]> {
  let summary = "Combines a value over all the serial loops";
  let arguments = (ins Kernel_Combiner:$combiner, AnyType:$input);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$combiner $input attr-dict `:` type($result)";
}

def Kernel_DotOp : Kernel_Op<"dot", [Pure]> {
  let summary = "The dot product of two pairs of bfloat16 numbers, each packed in an i32";
  let description = [{ It is only ever the input of a `reduce add`. }];
  let arguments = (ins I32:$lhs, I32:$rhs);
  let results = (outs F32:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict";
}

def Kernel_ContractOp : Kernel_Op<"contract", [Pure, HasParent<"NestOp">]> {
  let summary = "The sum of the products of two loads over the serial loops that both depend on";
  let description = [{
    It is a matmul whose result is never stored, as the scores of fused attention are. A `reduce`
    of what is computed from it runs over the remaining serial loops.
  }];
  let arguments = (ins F32:$lhs, F32:$rhs);
  let results = (outs F32:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict";
}

//===- Launches ---------------------------------------------------------------------------------===//

def Kernel_CallOp : Kernel_Op<"call"> {
  let summary = "Calls a user-defined function on row-major buffers";
  let description = [{
    `signature` has the tensor type of each argument, with `none` for an unused result, which has
    no buffer.
  }];
  let arguments = (ins
    FlatSymbolRefAttr:$callee, Arg<Variadic<Kernel_Buffer>, "", [MemRead, MemWrite]>:$buffers,
    TypeAttrOf<FunctionType>:$signature, DictionaryAttr:$op_attributes);
  let assemblyFormat = "$callee `(` $buffers `)` $op_attributes `as` $signature attr-dict `on` type($buffers)";
}

def Kernel_LaunchOp : Kernel_Op<"launch"> {
  let summary = "Runs a function's tasks on the buffers at `offsets` in the arena";
  let description = [{ With a `signature` and `op_attributes`, it is what a `kernel.call` has become. }];
  let arguments = (ins
    StrAttr:$label, FlatSymbolRefAttr:$callee, DenseI64ArrayAttr:$offsets, I64Attr:$tasks,
    I64Attr:$flops, I64Attr:$bytes, UnitAttr:$overlaps,
    OptionalAttr<TypeAttrOf<FunctionType>>:$signature, OptionalAttr<DictionaryAttr>:$op_attributes);
  let assemblyFormat = "(`overlaps` $overlaps^)? $label $callee $offsets `tasks` $tasks attr-dict";
}
