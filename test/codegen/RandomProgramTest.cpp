// Compiles random programs for every kind of target, and compares them with the float64 evaluator.
// ONNXC_SEEDS=N runs N programs on each target, from the seed ONNXC_FIRST_SEED.
#include <gtest/gtest.h>

#include "codegen/cpu/CpuBackend.h"
#include "codegen/cuda/CudaBackend.h"
#include "test/codegen/AmxEmulator.h"
#include "test/codegen/Differential.h"
#include "test/codegen/RandomProgram.h"

namespace onnxc::test {
namespace {

using enum Precision;

unsigned getEnvInteger(const char* name, unsigned defaultValue) {
  const char* value = std::getenv(name);
  return value ? std::stoul(value) : defaultValue;
}

struct Seeds {
  unsigned first, count;
};

void checkPrograms(const Backend& backend, Precision precision, Seeds seeds, int64_t maxElements) {
  unsigned first = getEnvInteger("ONNXC_FIRST_SEED", seeds.first);
  for (unsigned seed : seq(first, first + getEnvInteger("ONNXC_SEEDS", seeds.count))) {
    MLIRContext context;
    OwningOpRef<ModuleOp> module = generateProgram(context, seed, maxElements);
    if (getEnvInteger("ONNXC_SHOW_PROGRAMS", 0))
      module->print(llvm::errs(), OpPrintingFlags().elideLargeElementsAttrs());
    EXPECT_EQ(
        findMismatch(*module, backend, getTolerance(precision), 1 + static_cast<int>(seed % 3)), "")
        << "seed " << seed;
  }
}

cpu::Target getCpu(StringRef name = "native") { return llvm::cantFail(cpu::Target::resolve(name)); }

void checkCpu(const cpu::Target& target, Precision precision, Seeds seeds, int64_t maxElements) {
  checkPrograms(cpu::CpuBackend(target, precision), precision, seeds, maxElements);
}

void checkCuda(Precision precision, Seeds seeds, int64_t maxElements) {
  checkPrograms(cuda::CudaBackend(llvm::cantFail(cuda::Target::resolve("stand-in", precision))),
                precision, seeds, maxElements);
}

TEST(RandomPrograms, Native) { checkCpu(getCpu(), Fp32, {0, 60}, 20'000); }
TEST(RandomPrograms, LargeEnoughForThreadsAndChunks) {
  checkCpu(getCpu(), Fp32, {100'000, 10}, 300'000);
}
TEST(RandomPrograms, NarrowVectors) { checkCpu(getCpu("x86-64-v2"), Fp32, {200'000, 20}, 20'000); }
// LLVM splits vectors that are too wide for the host, so AVX-512's tiles run anywhere.
TEST(RandomPrograms, WideVectors) {
  cpu::Target target = getCpu();
  target.registers = {16, 32};
  checkCpu(target, Fp32, {300'000, 20}, 20'000);
}
TEST(RandomPrograms, Bf16) { checkCpu(getCpu(), Bf16, {800'000, 20}, 150'000); }
TEST(RandomPrograms, Amx) { checkCpu(enableAmx(), Bf16, {900'000, 20}, 150'000); }

TEST(RandomPrograms, Cuda) { checkCuda(Fp32, {400'000, 30}, 10'000); }
TEST(RandomPrograms, CudaLargeEnoughForVectors) { checkCuda(Fp32, {500'000, 4}, 150'000); }
TEST(RandomPrograms, CudaTf32) { checkCuda(Tf32, {600'000, 15}, 10'000); }
TEST(RandomPrograms, CudaBf16) { checkCuda(Bf16, {700'000, 15}, 10'000); }

}  // namespace
}  // namespace onnxc::test
