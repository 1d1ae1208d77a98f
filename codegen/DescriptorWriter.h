// Lists the fields of a planned module's `abi::Model`, for both object files and C++ source.
#pragma once

#include "dialects/kernel/Kernel.h"
#include "dialects/layer/Module.h"
#include "runtime/abi/Abi.h"

namespace onnxc {

/// Types narrower than 32 bits are described as bytes.
inline abi::ElementType getStorageType(ShapedType type) {
  if (type.getElementType().isInteger(64)) return abi::ElementType::I64;
  return type.getElementTypeBitWidth() == 32 ? abi::ElementType::F32 : abi::ElementType::Bool;
}

/// A subclass defines how each kind of constant is represented as a `Value`.
template <typename Value>
class DescriptorWriter {
 public:
  explicit DescriptorWriter(ModuleOp module) : module(module) {}
  virtual ~DescriptorWriter() = default;

 protected:
  /// Identifies the ABI type of a list's items.
  struct ItemType {
    StringRef name;
    size_t bytes;
  };

  virtual Value makeNull() = 0;
  virtual Value makeInteger(int64_t value) = 0;
  virtual Value makeEnum(StringRef typeName, int64_t value) = 0;
  /// A null pointer if `text` is null.
  virtual Value makeString(StringAttr text) = 0;
  virtual Value makeStruct(ArrayRef<Value> fields) = 0;
  // Each of these defines a constant array, and returns its address.
  virtual Value defineBytes(StringRef bytes) = 0;
  virtual Value defineIntegers(ArrayRef<int64_t> values) = 0;
  virtual Value defineArray(ItemType type, ArrayRef<Value> items) = 0;
  virtual Value getItemAddress(const Value& array, ItemType type, int64_t index) = 0;
  /// Returns an `abi::Program`.
  virtual Value describeProgram(func::FuncOp program) = 0;

  template <typename Item>
  static ItemType getItemType() {
    return {llvm::getTypeName<Item>(), sizeof(Item)};
  }

  template <typename Enum>
  Value makeEnumAs(auto value) {
    return makeEnum(llvm::getTypeName<Enum>(), std::to_underlying(value));
  }

  Value makeList(const Value& address, size_t count) {
    return makeStruct({address, makeInteger(static_cast<int64_t>(count))});
  }

  Value makeIntegerList(ArrayRef<int64_t> values) {
    return makeList(values.empty() ? makeNull() : defineIntegers(values), values.size());
  }

  /// Returns the address of an array with `describe(source)` for each of `sources`.
  template <typename Item>
  Value describeArray(const auto& sources, auto describe) {
    std::vector<Value> items;
    for (auto source : sources) items.push_back(describe(source));
    return items.empty() ? makeNull() : defineArray(getItemType<Item>(), items);
  }

  template <typename Item>
  Value describeList(const auto& sources, auto describe) {
    return makeList(describeArray<Item>(sources, describe), llvm::range_size(sources));
  }

  /// The fields that depend on how the descriptor is linked.
  struct LinkedFields {
    Value version, file, nextVariant, createGpuExecutor;
  };

  Value describeModel(const LinkedFields& linked) {
    using enum layer::ProgramKind;
    using layer::getTypedAttr;
    auto cpu = getTypedAttr<kernel::CpuTargetAttr>(module);
    auto gpu = getTypedAttr<kernel::GpuTargetAttr>(module);
    auto arena = getTypedAttr<kernel::ArenaInfoAttr>(module);
    auto batch = getTypedAttr<layer::BatchAttr>(module);
    auto distributed = getTypedAttr<layer::DistributedAttr>(module);
    auto optimizer = getTypedAttr<layer::OptimizerAttr>(module);
    auto accumulation = getTypedAttr<layer::AccumulationAttr>(module);
    auto globals = to_vector(module.template getOps<kernel::GlobalOp>());
    Value tensors = describeArray<abi::Tensor>(
        globals, [&](kernel::GlobalOp global) { return describeTensor(global); });

    auto describeObjective = [&](layer::ObjectiveAttr info) {
      FlatSymbolRefAttr target = info.getTarget();
      auto found = llvm::find(globals, target ? module.lookupSymbol(target) : nullptr);
      return makeStruct(
          {makeString(info.getLoss()),
           target ? getItemAddress(tensors, getItemType<abi::Tensor>(), found - globals.begin())
                  : makeNull(),
           makeInteger(info.getClassCount()), makeInteger(info.getOutputIndex()),
           makeString(info.getCrossBatchNode()), describeProgramKind(Step, info.getLoss()),
           describeProgramKind(Evaluate, info.getLoss()),
           describeProgramKind(Gradients, info.getLoss())});
    };
    auto describeString = [&](StringAttr text) { return makeString(text); };
    auto describeGpuKernel = [&](kernel::GpuKernelAttr kernel) {
      return makeStruct({makeString(kernel.getSymbol()), describeImage(kernel.getPortable()),
                         describeImage(kernel.getHopper())});
    };
    return makeStruct(
        {linked.version,
         makeString(cpu ? cpu.getCpu() : nullptr),
         describeList<const char*>(cpu ? cpu.getFeatures() : ArrayRef<StringAttr>(),
                                   describeString),
         makeString(optimizer ? optimizer.getLabel() : nullptr),
         makeInteger(batch ? batch.getSize() : 0),
         makeInteger(distributed ? distributed.getGlobalBatchSize() : 0),
         makeString(batch ? batch.getCrossBatchNode() : nullptr),
         makeInteger(arena.getBytes()),
         makeInteger(arena.getScratchOffset()),
         makeInteger(arena.getPrivateOffset()),
         makeList(tensors, globals.size()),
         describeList<abi::Objective>(getValues(getTypedAttr<layer::ObjectivesAttr>(module)),
                                      describeObjective),
         describeProgramKind(Predict),
         describeProgramKind(PredictRow),
         describeProgramKind(Decode),
         describeProgramKind(Prepare),
         describeProgramKind(Forward),
         describeProgramKind(Backward),
         describeProgramKind(Update),
         makeInteger(accumulation ? accumulation.getStepCount() : 0),
         describeList<const char*>(getValues(getTypedAttr<layer::ErrorMessagesAttr>(module)),
                                   describeString),
         linked.file,
         linked.nextVariant,
         describeList<abi::GpuKernel>(gpu ? gpu.getKernels() : ArrayRef<kernel::GpuKernelAttr>(),
                                      describeGpuKernel),
         makeInteger(gpu ? gpu.getCapability() : 0),
         linked.createGpuExecutor});
  }

  ModuleOp module;

 private:
  /// The items of a list attribute, which may be null.
  static auto getValues(auto list) {
    return list ? list.getValues() : decltype(list.getValues())();
  }

  Value describeProgramKind(layer::ProgramKind kind, StringRef loss = {}) {
    func::FuncOp program = layer::findProgram(module, kind, loss);
    return program ? describeProgram(program) : makeList(makeNull(), 0);
  }

  Value describeTensor(kernel::GlobalOp global) {
    constexpr std::array storageDataTypes{1, 7, 9};  // The `TensorProto.DataType` of each.
    layer::TensorInfoAttr info = global.getInfo();
    abi::ElementType storage = getStorageType(info.getType());
    DenseI64ArrayAttr fileOffsets = info.getFileOffsets();
    auto describeEntry = [&](layer::StateEntryAttr entry) {
      return makeStruct({makeString(entry.getKey()), makeIntegerList(entry.getShape()),
                         makeIntegerList(entry.getOffsets()), describeLayout(entry.getLayout())});
    };
    return makeStruct(
        {makeString(info.getLabel()), makeEnumAs<abi::Role>(info.getRole()),
         makeEnumAs<abi::ElementType>(storage),
         makeInteger(info.getDeclaredType() != 0 ? info.getDeclaredType()
                                                 : storageDataTypes[std::to_underlying(storage)]),
         makeIntegerList(info.getType().getShape()), describeLayout(*global.getLayout()),
         makeInteger(*global.getOffset()), describeInitialValue(info),
         makeIntegerList(fileOffsets ? fileOffsets.asArrayRef() : ArrayRef<int64_t>()),
         makeString(info.getIndexUser()), makeInteger(info.getIndexLimit()),
         makeEnumAs<abi::Domain>(info.getDomain()), makeInteger(info.getBatchAxis()),
         describeList<abi::StateEntry>(getValues(info.getStateEntries()), describeEntry),
         makeInteger(info.getIsOptional()), makeInteger(info.getLengthAxis())});
  }

  /// Row-major bytes, with one byte for each i1.
  Value describeInitialValue(layer::TensorInfoAttr info) {
    DenseElementsAttr values = info.getInitial();
    if (!values) return makeNull();
    ArrayRef<char> data = values.getRawData();
    // The arena starts as zeros, so the optimizer's moments take no space in the binary.
    if (!info.getFileOffsets() && all_of(data, std::logical_not())) return makeNull();
    std::string bytes;
    if (values.getElementType().isInteger(1))
      for (bool flag : values.getValues<bool>()) bytes += static_cast<char>(flag);
    else
      for (int64_t i = 0; i < (values.isSplat() ? values.size() : 1); ++i)
        bytes.append(data.data(), data.size());
    return bytes.empty() ? makeNull() : defineBytes(bytes);
  }

  /// `layout` has the size and then the stride of each dimension.
  Value describeLayout(ArrayRef<int64_t> layout) {
    return describeList<abi::LayoutDimension>(seq(layout.size() / 2), [&](size_t index) {
      return makeStruct({makeInteger(layout[2 * index]), makeInteger(layout[2 * index + 1])});
    });
  }

  Value describeImage(kernel::GpuImageAttr image) {
    return makeStruct({makeString(image ? image.getPtx() : nullptr),
                       makeInteger(image ? image.getSharedBytes() : 0)});
  }
};

}  // namespace onnxc
