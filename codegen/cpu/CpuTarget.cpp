// Looks a processor up in LLVM.
#include "codegen/cpu/CpuTarget.h"

#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/X86TargetParser.h"

namespace onnxc::cpu {

static llvm::Expected<Target> resolveX86(Target target, StringRef name) {
  if (name == "native") {
    target.cpu = llvm::sys::getHostCPUName();
    for (const auto& [feature, present] : llvm::sys::getHostCPUFeatures())
      if (present) target.features.push_back(feature.str());
  } else if (llvm::X86::parseArchX86(name, /*Only64Bit=*/true) != llvm::X86::CK_None) {
    SmallVector<StringRef> features;
    llvm::X86::getFeaturesForCPU(name, features);
    llvm::StringMap<bool> all;  // The table leaves out what is implied, as AVX is by AVX2.
    for (StringRef feature : features) {
      all[feature] = true;
      llvm::X86::updateImpliedFeatures(feature, /*Enabled=*/true, all);
    }
    for (StringRef feature : all.keys()) target.features.push_back(feature.str());
  } else {
    return llvm::createStringError(
        "--cpu " + name +
        " is not a known processor; try native, x86-64-v2, x86-64-v3 or x86-64-v4");
  }
  llvm::sort(target.features);
  auto hasFeature = [&](StringRef feature) { return is_contained(target.features, feature); };
  target.registers = hasFeature("avx512f")
                         ? RegisterFile{16, 32, hasFeature("avx512bf16"), hasFeature("amx-bf16")}
                     : hasFeature("avx") ? RegisterFile{8, 16}
                                         : RegisterFile{4, 16};
  return target;
}

llvm::Expected<Target> Target::resolve(StringRef name, StringRef triple) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  Target target{llvm::Triple(triple.empty() ? llvm::sys::getProcessTriple()
                                            : llvm::Triple::normalize(triple)),
                name.str()};
  if (target.triple.getArch() == llvm::Triple::UnknownArch)
    return llvm::createStringError("--triple " + triple +
                                   " does not name an architecture that LLVM knows");
  if (target.triple.getArch() == llvm::Triple::x86_64) return resolveX86(target, name);
  if (name != "native")
    return llvm::createStringError("--cpu " + name +
                                   " is only for x86-64; omit --cpu with --triple " + triple);
  // Every AArch64 processor has NEON. Where there are no vectors, a vector becomes four scalars.
  target.cpu = "generic";
  target.registers = {4, target.triple.isAArch64() ? 32 : target.triple.isWasm() ? 16 : 8};
  return target;
}

std::unique_ptr<llvm::TargetMachine> Target::createTargetMachine() const {
  std::string error;
  // The features alone say what may be used: a virtual machine can hide some of its processor's.
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, triple.isX86() ? "x86-64" : cpu,
                                features.empty() ? "" : "+" + llvm::join(features, ",+"), {},
                                llvm::Reloc::PIC_));
}

}  // namespace onnxc::cpu
