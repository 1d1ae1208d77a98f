// Device primitives. The tests' emulator implements exactly the instructions named here.
#include "codegen/cuda/KernelBuilder.h"

#include "dialects/kernel/Kernel.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace onnxc::cuda {
namespace {

constexpr unsigned globalAddressSpace = 1, sharedAddressSpace = 3;
constexpr StringLiteral sharedSymbol = "shared_memory";
constexpr int64_t swizzlePeriodBytes = 1024;

unsigned getAlignment(Type type) {
  if (isa<LLVM::LLVMPointerType>(type)) return sizeof(uint64_t);
  auto vector = dyn_cast<VectorType>(type);
  unsigned bytes = llvm::divideCeil(getElementTypeOrSelf(type).getIntOrFloatBitWidth(), 8) *
                   (vector ? vector.getNumElements() : 1);
  return std::min(bytes, 16U);
}

Type getStructType(MLIRContext* context, TypeRange fields) {
  return LLVM::LLVMStructType::getLiteral(context, to_vector(fields));
}

}  // namespace

KernelBuilder::KernelBuilder(ModuleOp module, StringRef name, size_t integerCount,
                             Architecture architecture)
    : builder(
          ImplicitLocOpBuilder::atBlockEnd(UnknownLoc::get(module.getContext()), module.getBody())),
      architecture(architecture) {
  // An external array is dynamic shared memory, which may exceed 48 KiB.
  builder.create<LLVM::GlobalOp>(LLVM::LLVMArrayType::get(builder.getI8Type(), 0),
                                 /*isConstant=*/false, LLVM::Linkage::External, sharedSymbol,
                                 Attribute(), swizzlePeriodBytes, sharedAddressSpace);
  SmallVector<Type> types(1 + integerCount, builder.getI64Type());
  types[0] = builder.getType<LLVM::LLVMPointerType>();
  function = builder.create<func::FuncOp>(name, builder.getFunctionType(types, {}));
  builder.setInsertionPointToEnd(function.addEntryBlock());
  parameters = function.getArguments();
}

void KernelBuilder::finish() {
  builder.create<func::ReturnOp>();
  layer::setTypedAttr<kernel::GpuResourcesAttr>(function, resources.sharedBytes,
                                                resources.minBlocksPerSm, resources.needsHopper);
  function.walk([&](math::Exp2Op op) {
    builder.setInsertionPoint(op);
    op.replaceAllUsesWith(approximateExp2(op.getOperand()));
    op.erase();
  });
}

Value KernelBuilder::getInt32(int64_t value) {
  return create<arith::ConstantOp>(builder.getI32IntegerAttr(static_cast<int32_t>(value)));
}
Value KernelBuilder::getInt64(int64_t value) {
  return create<arith::ConstantOp>(builder.getI64IntegerAttr(value));
}
Value KernelBuilder::getFloat(double value) {
  return create<arith::ConstantOp>(builder.getF32FloatAttr(static_cast<float>(value)));
}
Value KernelBuilder::getTrue() { return create<arith::ConstantOp>(builder.getBoolAttr(true)); }

Value KernelBuilder::callIntrinsic(StringRef name, Type result, ValueRange operands) {
  StringAttr full = builder.getStringAttr("llvm.nvvm." + name);
  if (result) return builder.create<LLVM::CallIntrinsicOp>(result, full, operands).getResult(0);
  builder.create<LLVM::CallIntrinsicOp>(full, operands);
  return nullptr;
}

Values KernelBuilder::emitAssembly(const std::string& text, ValueRange accumulators,
                                   ValueRange inputs) {
  std::vector<std::string> constraints(accumulators.size(), "=f");
  for (size_t index : seq(accumulators.size())) constraints.push_back(std::to_string(index));
  constraints.insert(constraints.end(), inputs.size(), "l");
  constraints.emplace_back("~{memory}");
  SmallVector<Type, 1> results;
  if (!accumulators.empty())
    results.push_back(getStructType(builder.getContext(), accumulators.getTypes()));
  NamedAttrList attributes;
  attributes.set("asm_string", builder.getStringAttr(text));
  attributes.set("constraints", builder.getStringAttr(llvm::join(constraints, ",")));
  attributes.set("has_side_effects", builder.getUnitAttr());
  auto op = builder.create<LLVM::InlineAsmOp>(
      results, to_vector(llvm::concat<Value>(accumulators, inputs)), attributes.getAttrs());
  return results.empty() ? Values() : extractFields(op.getRes());
}

Values KernelBuilder::extractFields(Value structure) {
  int64_t count = std::ssize(cast<LLVM::LLVMStructType>(structure.getType()).getBody());
  return map_to_vector(
      seq(count), [&](int64_t index) { return create<LLVM::ExtractValueOp>(structure, index); });
}

//===- Threads -------------------------------------------------------------------------------===//

Value KernelBuilder::getThreadIndex() {
  return callIntrinsic("read.ptx.sreg.tid.x", builder.getI32Type());
}
Value KernelBuilder::getBlockIndex() {
  return callIntrinsic("read.ptx.sreg.ctaid.x", builder.getI32Type());
}
void KernelBuilder::synchronizeBlock() {
  callIntrinsic("barrier.cta.sync.aligned.all", nullptr, getInt32(0));
}

void KernelBuilder::waitForPreviousKernel() {
  if (!architecture.hasDependentLaunch()) return;
  callIntrinsic("griddepcontrol.wait");
  callIntrinsic("griddepcontrol.launch.dependents");
}

Value KernelBuilder::shuffleXor(Value value, int64_t mask) {
  Type type = value.getType();
  Type i32 = builder.getI32Type();
  if (type == i32)
    return callIntrinsic(
        "shfl.sync.bfly.i32", i32,
        {/*all lanes*/ getInt32(-1), value, getInt32(mask), getInt32(warpThreads - 1)});
  if (type.isF32())
    return create<arith::BitcastOp>(type, shuffleXor(create<arith::BitcastOp>(i32, value), mask));
  if (!type.isInteger(64))
    return create<arith::TruncIOp>(type, shuffleXor(create<arith::ExtUIOp>(i32, value), mask));
  auto shuffleLowHalf = [&](Value both) {
    return create<arith::ExtUIOp>(type, shuffleXor(create<arith::TruncIOp>(i32, both), mask));
  };
  Value bits = getInt64(32);
  Value low = shuffleLowHalf(value);
  return create<arith::OrIOp>(
      low, create<arith::ShLIOp>(shuffleLowHalf(create<arith::ShRUIOp>(value, bits)), bits));
}

Value KernelBuilder::ballot(Value condition) {
  return callIntrinsic("vote.ballot.sync", builder.getI32Type(), {getInt32(-1), condition});
}

//===- Memory --------------------------------------------------------------------------------===//

void KernelBuilder::reserveShared(int64_t bytes) {
  resources.sharedBytes = std::max(resources.sharedBytes, bytes);
}

Value KernelBuilder::getSharedAddress(Value byteOffset) {
  Type pointer = builder.getType<LLVM::LLVMPointerType>(sharedAddressSpace);
  return addBytes(create<LLVM::AddressOfOp>(pointer, sharedSymbol), byteOffset);
}

Value KernelBuilder::addBytes(Value pointer, Value byteOffset) {
  return create<LLVM::GEPOp>(pointer.getType(), builder.getI8Type(), pointer, byteOffset);
}

Value KernelBuilder::addBytes(Value pointer, int64_t byteOffset) {
  return addBytes(pointer, getInt64(byteOffset));
}

Value KernelBuilder::load(Type type, Value pointer) {
  return create<LLVM::LoadOp>(type, pointer, getAlignment(type));
}

void KernelBuilder::store(Value value, Value pointer) {
  builder.create<LLVM::StoreOp>(value, pointer, getAlignment(value.getType()));
}

Values KernelBuilder::loadFloats(int64_t count, Value pointer) {
  Value all = load(VectorType::get(count, builder.getF32Type()), pointer);
  return map_to_vector(seq(count),
                       [&](int64_t index) { return create<vector::ExtractOp>(all, index); });
}

void KernelBuilder::storeFloats(ValueRange floats, Value pointer) {
  auto type = VectorType::get(std::ssize(floats), builder.getF32Type());
  store(create<vector::FromElementsOp>(type, floats), pointer);
}

void KernelBuilder::copyAsync(Value to, Value from, int64_t bytes, Value isValid, bool usesL1) {
  Type global = builder.getType<LLVM::LLVMPointerType>(globalAddressSpace);
  callIntrinsic(
      fmt::format("cp.async.{}.shared.global.{}.s", usesL1 || bytes < 16 ? "ca" : "cg", bytes), {},
      {to, create<LLVM::AddrSpaceCastOp>(global, from),
       create<arith::SelectOp>(isValid, getInt32(bytes), getInt32(0))});
}

void KernelBuilder::commitCopies() {
  if (architecture.hasAsyncCopy()) callIntrinsic("cp.async.commit.group");
}

void KernelBuilder::waitForCopies(int64_t pendingCount) {
  if (architecture.hasAsyncCopy()) callIntrinsic("cp.async.wait.group", {}, getInt32(pendingCount));
}

//===- Tensor cores --------------------------------------------------------------------------===//

Values KernelBuilder::loadMatrices(Value rowAddress, bool transposes) {
  Type registers = getStructType(builder.getContext(), SmallVector<Type>(4, builder.getI32Type()));
  return extractFields(callIntrinsic(
      transposes ? "ldmatrix.sync.aligned.m8n8.x4.trans.b16" : "ldmatrix.sync.aligned.m8n8.x4.b16",
      registers, rowAddress));
}

Value KernelBuilder::packOperand(ValueRange floats) {
  if (floats.size() == 1) return callIntrinsic("f2tf32.rna", builder.getI32Type(), floats);
  // The instruction puts its first operand in the upper half.
  Value pair = callIntrinsic("ff2bf16x2.rn", VectorType::get(2, builder.getBF16Type()),
                             {floats[1], floats[0]});
  return create<LLVM::BitcastOp>(builder.getI32Type(), pair);
}

void KernelBuilder::multiplyFragments(Precision precision, ValueRange a, ValueRange b,
                                      MutableArrayRef<Value> c) {
  for (size_t half : {0, 1}) {
    MutableArrayRef sums = c.slice(4 * half, 4);
    Values operands(a);
    operands.append({b[half], b[half + 2]});
    append_range(operands, sums);
    Value result = callIntrinsic(
        precision == Precision::Tf32 ? "mma.m16n8k8.row.col.tf32" : "mma.m16n8k16.row.col.bf16",
        getStructType(builder.getContext(), ValueRange(sums).getTypes()), operands);
    llvm::copy(extractFields(result), sums.begin());
  }
}

void KernelBuilder::fenceSharedWrites() { emitAssembly("fence.proxy.async.shared::cta;"); }

void KernelBuilder::beginWarpgroupMatmul() {
  resources.needsHopper = true;
  callIntrinsic("wgmma.fence.sync.aligned");
}

/// Addresses and strides are in units of 16 bytes: the start in bits 0 to 13, the leading
/// dimension's stride from bit 16, that of groups of 8 rows from bit 32, and the swizzle in bit 62.
Value KernelBuilder::encodeDescriptor(const MatrixDescriptor& matrix) {
  Value address = create<LLVM::PtrToIntOp>(builder.getI64Type(), matrix.address);
  Value start =
      create<arith::ShRUIOp>(create<arith::AndIOp>(address, getInt64(0x3FFFF)), getInt64(4));
  int64_t leadingStride = matrix.isKMajor ? 1 : matrix.panelBytes / 16;
  return create<arith::OrIOp>(
      start, getInt64(leadingStride << 16 | swizzlePeriodBytes / 16 << 32 | int64_t{1} << 62));
}

Values KernelBuilder::multiplyInWarpgroup(const MatrixDescriptor& a, const MatrixDescriptor& b,
                                          ValueRange c) {
  return emitAssembly(
      fmt::format("wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16 {{${}}}, ${}, ${}, 1, 1, "
                  "1, {:d}, {:d};",
                  2 * c.size(), fmt::join(to_vector(seq(c.size())), ", $"), 2 * c.size(),
                  2 * c.size() + 1, !a.isKMajor, !b.isKMajor),
      c, {encodeDescriptor(a), encodeDescriptor(b)});
}

Values KernelBuilder::finishWarpgroupMatmul(ValueRange c, function_ref<void()> meanwhile) {
  callIntrinsic("wgmma.commit_group.sync.aligned");
  meanwhile();
  // As operands, the accumulators cannot be read or copied before the wait.
  return emitAssembly("wgmma.wait_group.sync.aligned 0;", c);
}

Value KernelBuilder::approximateExp2(Value x) {
  auto type = dyn_cast<VectorType>(x.getType());
  if (!type) return callIntrinsic("ex2.approx.ftz.f", x.getType(), x);
  return create<vector::FromElementsOp>(
      type, map_to_vector(seq(type.getNumElements()), [&](int64_t lane) {
        return approximateExp2(create<vector::ExtractOp>(x, lane));
      }));
}

Value KernelBuilder::getMaximum(Value x, Value y) { return create<arith::MaximumFOp>(x, y); }

//===- Control flow --------------------------------------------------------------------------===//

void KernelBuilder::emitIf(Value condition, function_ref<void()> body) {
  auto branch = builder.create<scf::IfOp>(condition);
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(branch.thenBlock());
  body();
}

Values KernelBuilder::emitLoop(Value begin, Value end, Value step, ValueRange carried,
                               function_ref<Values(Value, ValueRange)> body) {
  auto op = builder.create<scf::ForOp>(begin, end, step, carried, [](auto&&...) {});
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToEnd(op.getBody());
  builder.create<scf::YieldOp>(body(op.getInductionVar(), op.getRegionIterArgs()));
  return op.getResults();
}

}  // namespace onnxc::cuda
