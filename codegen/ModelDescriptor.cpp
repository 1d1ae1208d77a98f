// Emits a model's descriptor as LLVM constants with the layout of the structs in Abi.h.
#include "codegen/ModelDescriptor.h"

#include "codegen/DescriptorWriter.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/Module.h"

using llvm::Constant;

namespace onnxc {
namespace {

SmallVector<double> getNumbers(Attribute attribute) {
  if (auto scalar = dyn_cast<IntegerAttr>(attribute)) return {static_cast<double>(scalar.getInt())};
  if (auto scalar = dyn_cast<FloatAttr>(attribute)) return {scalar.getValueAsDouble()};
  if (auto array = dyn_cast<DenseI64ArrayAttr>(attribute))
    return llvm::to_vector_of<double>(array.asArrayRef());
  if (auto array = dyn_cast<DenseF32ArrayAttr>(attribute))
    return llvm::to_vector_of<double>(array.asArrayRef());
  return {};
}

class ObjectDescriptorWriter : DescriptorWriter<Constant*> {
 public:
  ObjectDescriptorWriter(ModuleOp source, llvm::Module& output)
      : DescriptorWriter(source), output(output), context(output.getContext()) {}

  void emitDescriptor(StringRef modelFile) {
    // Null unless the linker renames it to another variant's descriptor.
    auto* nextVariant = new llvm::GlobalVariable(output, int64Type, /*isConstant=*/true,
                                                 llvm::GlobalValue::ExternalWeakLinkage, nullptr,
                                                 "onnxc_next_variant");
    Constant* file =
        modelFile.empty() ? makeNull() : output.getOrInsertGlobal(modelFileSymbol, int64Type);
    Constant* model =
        describeModel({makeInteger(abi::version), makeList(file, modelFile.size()), nextVariant,
                       isGpu ? declareFunction("onnxc_cuda_executor") : makeNull()});
    auto* descriptor = cast<llvm::GlobalVariable>(defineArray(getItemType<abi::Model>(), model));
    descriptor->setName("onnxc_model");
    descriptor->setLinkage(llvm::GlobalValue::ExternalLinkage);
  }

 private:
  //===- Launches ----------------------------------------------------------------------------===//

  Constant* describeProgram(func::FuncOp program) override {
    return describeBlock(program.front());
  }

  Constant* describeBlock(Block& block) {
    auto ops = filter_to_vector(make_pointer_range(block),
                                llvm::IsaPred<kernel::LaunchOp, kernel::BatchTileOp>);
    return describeList<abi::Launch>(ops, [&](Operation* op) {
      auto launch = dyn_cast<kernel::LaunchOp>(op);
      return launch ? describeLaunch(launch) : describeBatchTile(cast<kernel::BatchTileOp>(op));
    });
  }

  Constant* describeLaunch(kernel::LaunchOp launch) {
    bool isCustom = launch.getSignature().has_value();
    auto parts = layer::getTypedAttr<kernel::LaunchPartsAttr>(launch);
    auto describePart = [&](kernel::LaunchPartAttr part) {
      return makeStruct({makeNull(), makeIntegerList(part.getOffsets()), makeInteger(0),
                         makeString(part.getLabel()), makeInteger(0), makeInteger(0), makeNull(),
                         makeNull(), makeList(makeNull(), 0)});
    };
    return makeStruct({isGpu || isCustom ? makeNull() : declareFunction(launch.getCallee()),
                       makeIntegerList(launch.getOffsets()), makeInteger(launch.getTasks()),
                       makeString(launch.getLabelAttr()), makeInteger(launch.getFlops()),
                       makeInteger(launch.getBytes()),
                       isGpu ? defineBytes(launch.getCallee()) : makeNull(),
                       isCustom ? describeCustomCall(launch) : makeNull(),
                       parts ? describeList<abi::Launch>(parts.getParts(), describePart)
                             : makeList(makeNull(), 0)});
  }

  Constant* describeBatchTile(kernel::BatchTileOp tile) {
    llvm::SetVector<StringRef> nodeNames;
    int64_t flops = 0, bytes = 0;
    for (auto launch : tile.getOps<kernel::LaunchOp>()) {
      nodeNames.insert_range(llvm::split(launch.getLabel(), " + "));
      flops += launch.getFlops();
      bytes += launch.getBytes();
    }
    return makeStruct({makeNull(), makeIntegerList({}), makeInteger(tile.getSlices()),
                       defineBytes(llvm::join(nodeNames, " + ")), makeInteger(flops),
                       makeInteger(bytes), makeNull(), makeNull(), describeBlock(*tile.getBody())});
  }

  Constant* describeCustomCall(kernel::LaunchOp launch) {
    FunctionType signature = *launch.getSignature();
    SmallVector<Type> types(signature.getInputs());
    append_range(types, signature.getResults());
    auto describeArgument = [&](Type type) {
      auto tensor = dyn_cast<ShapedType>(type);
      if (!tensor) return makeStruct({makeIntegerList({}), makeInteger(0), makeInteger(0)});
      return makeStruct({makeIntegerList(tensor.getShape()), makeInteger(tensor.getNumElements()),
                         makeEnumAs<abi::ElementType>(getStorageType(tensor))});
    };
    auto describeAttribute = [&](NamedAttribute named) {
      SmallVector<double> numbers = getNumbers(named.getValue());
      return makeStruct(
          {makeString(named.getName()), makeString(dyn_cast<StringAttr>(named.getValue())),
           makeList(defineGlobal(llvm::ConstantDataArray::get(context, numbers)), numbers.size())});
    };
    return defineArray(getItemType<abi::CustomCall>(),
                       makeStruct({declareFunction(launch.getCallee()),
                                   describeList<abi::CustomArgument>(types, describeArgument),
                                   makeInteger(signature.getNumInputs()),
                                   describeList<abi::CustomAttribute>(*launch.getOpAttributes(),
                                                                      describeAttribute)}));
  }

  //===- Constants ---------------------------------------------------------------------------===//

  Constant* makeNull() override {
    return llvm::ConstantPointerNull::get(llvm::PointerType::getUnqual(context));
  }

  Constant* makeInteger(int64_t value) override {
    return llvm::ConstantInt::getSigned(int64Type, value);
  }

  Constant* makeEnum(StringRef, int64_t value) override { return makeInteger(value); }

  Constant* makeString(StringAttr text) override {
    Constant*& global = strings[text];
    if (!global) global = text ? defineBytes(text) : makeNull();
    return global;
  }

  Constant* makeStruct(ArrayRef<Constant*> fields) override {
    return llvm::ConstantStruct::getAnon(context, fields);
  }

  Constant* defineBytes(StringRef bytes) override {
    return defineGlobal(llvm::ConstantDataArray::getString(context, bytes));
  }

  Constant* defineIntegers(ArrayRef<int64_t> values) override {
    return defineGlobal(llvm::ConstantDataArray::get(context, values));
  }

  Constant* defineArray(ItemType type, ArrayRef<Constant*> items) override {
    Constant* array = makeStruct(items);
    if (output.getDataLayout().getTypeAllocSize(array->getType()) != items.size() * type.bytes)
      llvm::reportFatalInternalError("the descriptor's " + type.name + " does not match Abi.h");
    return defineGlobal(array);
  }

  Constant* getItemAddress(Constant* const& array, ItemType type, int64_t index) override {
    return llvm::ConstantExpr::getGetElementPtr(
        llvm::Type::getInt8Ty(context), array,
        makeInteger(index * static_cast<int64_t>(type.bytes)));
  }

  /// Only its address is taken, so its type does not matter.
  Constant* declareFunction(StringRef name) {
    return cast<Constant>(
        output.getOrInsertFunction(name, llvm::Type::getVoidTy(context)).getCallee());
  }

  Constant* defineGlobal(Constant* value) {
    auto* global = new llvm::GlobalVariable(output, value->getType(), /*isConstant=*/true,
                                            llvm::GlobalValue::PrivateLinkage, value);
    global->setAlignment(llvm::Align(sizeof(int64_t)));
    return global;
  }

  llvm::Module& output;
  llvm::LLVMContext& context;
  llvm::IntegerType* int64Type = llvm::Type::getInt64Ty(context);
  bool isGpu = layer::getTypedAttr<kernel::GpuTargetAttr>(module) != nullptr;
  DenseMap<StringAttr, Constant*> strings;  // Both of a GPU kernel's images may be the same PTX.
};

}  // namespace

void emitDescriptor(ModuleOp module, StringRef modelFile, llvm::Module& output) {
  ObjectDescriptorWriter(module, output).emitDescriptor(modelFile);
}

}  // namespace onnxc
