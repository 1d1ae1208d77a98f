// Rewrites a kernel so that it checks every access and calls the host for each NVVM intrinsic.
#include "test/cuda_emulator/JitImage.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Transforms/Utils/Cloning.h"

using namespace llvm;

namespace onnxc::emulator {
namespace {

constexpr unsigned sharedAddressSpace = 3;
constexpr unsigned maxOperandWords = 256;

Constant* getHostAddress(const void* address, Type* pointer) {
  Type* integer = Type::getInt64Ty(pointer->getContext());
  return ConstantExpr::getIntToPtr(ConstantInt::get(integer, reinterpret_cast<uintptr_t>(address)),
                                   pointer);
}

template <typename Function>
void callHost(IRBuilder<>& builder, Function* function, ArrayRef<Value*> arguments) {
  auto types = map_to_vector(arguments, [](Value* argument) { return argument->getType(); });
  builder.CreateCall(FunctionType::get(builder.getVoidTy(), types, false),
                     getHostAddress(reinterpret_cast<const void*>(function), builder.getPtrTy()),
                     arguments);
}

void instrumentKernel(Function& kernel) {
  IRBuilder<> builder(&kernel.front().front());
  Value* words = builder.CreateAlloca(builder.getInt32Ty(), builder.getInt32(maxOperandWords));
  for (Instruction* instruction : to_vector(make_pointer_range(instructions(kernel)))) {
    builder.SetInsertPoint(instruction);
    if (Value* pointer = getLoadStorePointerOperand(instruction)) {
      bool isShared = getLoadStoreAddressSpace(instruction) == sharedAddressSpace;
      callHost(
          builder, isShared ? checkShared : checkGlobal,
          {builder.CreatePtrToInt(pointer, builder.getInt64Ty()),
           builder.getInt64(kernel.getDataLayout().getTypeStoreSize(getLoadStoreType(instruction))),
           builder.getInt64(getLoadStoreAlignment(instruction).value()),
           builder.getInt64(isa<StoreInst>(instruction))});
    }
    auto* call = dyn_cast<CallInst>(instruction);
    if (!call) continue;
    auto* assembly = dyn_cast<InlineAsm>(call->getCalledOperand());
    StringRef name = assembly ? assembly->getAsmString() : call->getCalledFunction()->getName();
    if (!assembly && !name.consume_front("llvm.nvvm.")) continue;
    for (uint64_t word = 0; Value* argument : call->args()) {
      builder.CreateAlignedStore(
          argument, builder.CreateConstGEP1_64(builder.getInt32Ty(), words, word), Align(4));
      word += divideCeil(kernel.getDataLayout().getTypeStoreSize(argument->getType()), 4);
    }
    if (name.starts_with("wgmma.mma_async")) {
      auto [head, transposesB] = name.rsplit(", ");
      callHost(
          builder, multiplyInWarpgroup,
          {words, builder.getInt64(call->arg_size() - 2), builder.getInt64(head.ends_with("1")),
           builder.getInt64(transposesB.starts_with("1"))});
    } else if (Intrinsic intrinsic = findIntrinsic(name)) {
      callHost(builder, intrinsic, words);
    } else {
      reportFatalInternalError("the emulator lacks the instruction " + name);
    }
    if (!call->use_empty())
      call->replaceAllUsesWith(builder.CreateAlignedLoad(call->getType(), words, Align(4)));
    call->eraseFromParent();
  }
}

/// `void name(const uint64_t* parameters)`
void addEntry(Function& kernel, const Twine& name) {
  IRBuilder<> builder(kernel.getContext());
  Function* entry =
      Function::Create(FunctionType::get(builder.getVoidTy(), builder.getPtrTy(), false),
                       Function::ExternalLinkage, name, kernel.getParent());
  builder.SetInsertPoint(BasicBlock::Create(kernel.getContext(), "", entry));
  SmallVector<Value*> arguments;
  for (Argument& argument : kernel.args())
    arguments.push_back(builder.CreateLoad(
        argument.getType(),
        builder.CreateConstGEP1_64(builder.getInt64Ty(), entry->getArg(0), argument.getArgNo())));
  builder.CreateCall(&kernel, arguments);
  builder.CreateRetVoid();
}

/// What x86 code calls to round. It expects the result in the low bits of a float's register.
float truncateToBf16(float x) { return bit_cast<float>(roundToBf16(bit_cast<uint32_t>(x))); }

class JitImage : public Image {
 public:
  JitImage(std::unique_ptr<LLVMContext> context, std::unique_ptr<Module> module)
      : context(std::move(context)), module(std::move(module)) {
    [[maybe_unused]] static bool hasFailed =
        InitializeNativeTarget() || InitializeNativeTargetAsmPrinter();
    auto host = cantFail(orc::JITTargetMachineBuilder::detectHost());
    host.setCodeGenOptLevel(CodeGenOptLevel::None);
    jit = cantFail(orc::LLJITBuilder().setJITTargetMachineBuilder(host).create());
    cantFail(jit->getMainJITDylib().define(
        orc::absoluteSymbols({{jit->mangleAndIntern("__truncsfbf2"),
                               orc::ExecutorSymbolDef::fromPtr(&truncateToBf16)}})));
  }

  const HostKernel* find(const std::string& name) override {
    if (auto found = kernels.find(name); found != kernels.end()) return &found->second;
    Function* original = module->getFunction(name);
    if (!original || original->getCallingConv() != CallingConv::PTX_Kernel) return nullptr;

    ValueToValueMapTy clones;
    std::unique_ptr<Module> kernelModule =
        CloneModule(*module, clones, [&](const GlobalValue* value) { return value == original; });
    kernelModule->setTargetTriple(jit->getTargetTriple());
    kernelModule->setDataLayout(jit->getDataLayout());
    Function& kernel = *kernelModule->getFunction(name);
    kernel.setCallingConv(CallingConv::C);
    kernel.setAttributes({});
    HostKernel& result = kernels[name] = {nullptr, kernel.arg_size()};
    for (GlobalVariable& shared : kernelModule->globals())
      shared.replaceAllUsesWith(getHostAddress(getSharedMemory(), shared.getType()));
    instrumentKernel(kernel);
    addEntry(kernel, name + ".entry");
    cantFail(jit->addIRModule({std::move(kernelModule), context}));
    result.entry = cantFail(jit->lookup(name + ".entry")).toPtr<void(const uint64_t*)>();
    return &result;
  }

 private:
  orc::ThreadSafeContext context;
  std::unique_ptr<Module> module;
  std::unique_ptr<orc::LLJIT> jit;
  std::map<std::string, HostKernel> kernels;
};

}  // namespace

std::unique_ptr<Image> Image::parse(const char* text) {
  auto context = std::make_unique<LLVMContext>();
  SMDiagnostic error;
  std::unique_ptr<Module> module = parseAssemblyString(text, error, *context);
  if (!module) return nullptr;
  return std::make_unique<JitImage>(std::move(context), std::move(module));
}

}  // namespace onnxc::emulator
