// Compares each variant's CPU features and batch size with this process's.
#include "runtime/host/Variants.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/host/Error.h"

namespace onnxc::runtime {
namespace {

#ifdef __x86_64__
/// Linux kills a process that uses the tile registers without this. It holds for all threads.
bool requestAmxPermission() {
  constexpr long requestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long tileData = 18;               // XFEATURE_XTILEDATA, which is also its bit in XCR0.
  return syscall(SYS_arch_prctl, requestPermission, tileData) == 0;
}
#endif

/// Code for AArch64 uses only baseline features.
std::string listMissingFeatures(const abi::Model& model) {
  std::string missing;
#ifdef __x86_64__
  __builtin_cpu_init();
  // The extensions that compiled arithmetic can use. The builtin takes only literals.
#define FEATURE(name) {name, __builtin_cpu_supports(name) != 0}
  const std::pair<std::string_view, bool> features[] = {
      FEATURE("sse3"),       FEATURE("ssse3"),      FEATURE("sse4.1"),
      FEATURE("sse4.2"),     FEATURE("sse4a"),      FEATURE("popcnt"),
      FEATURE("avx"),        FEATURE("avx2"),       FEATURE("fma"),
      FEATURE("f16c"),       FEATURE("bmi"),        FEATURE("bmi2"),
      FEATURE("lzcnt"),      FEATURE("movbe"),      FEATURE("gfni"),
      FEATURE("avxvnni"),    FEATURE("avx512f"),    FEATURE("avx512vl"),
      FEATURE("avx512bw"),   FEATURE("avx512dq"),   FEATURE("avx512cd"),
      FEATURE("avx512vbmi"), FEATURE("avx512vnni"), FEATURE("avx512vbmi2"),
      FEATURE("avx512bf16"), FEATURE("avx512fp16"), FEATURE("avx512vpopcntdq"),
      FEATURE("amx-bf16")};
#undef FEATURE
  for (auto [name, isSupported] : features)
    if (!isSupported && std::ranges::contains(model.cpuFeatures, name))
      missing.append(missing.empty() ? "" : ", ").append(name);
  if (missing.empty() && std::ranges::contains(model.cpuFeatures, std::string_view("amx-bf16")) &&
      !requestAmxPermission())
    missing = "the operating system's permission to use AMX (Linux 5.16 or later)";
#endif
  return missing;
}

/// The smallest batch size that covers a rank's share of the global batch, or else the largest.
int64_t selectBatchSize(const abi::Model& first, int rankCount) {
  auto coversGlobalBatch = [&](int64_t batch) { return batch * rankCount >= first.globalBatch; };
  int64_t best = first.batch;
  for (const abi::Model* variant = &first; variant; variant = variant->nextVariant)
    if (coversGlobalBatch(best) ? coversGlobalBatch(variant->batch) && variant->batch < best
                                : variant->batch > best)
      best = variant->batch;
  return best;
}

}  // namespace

abi::Model selectVariant(const abi::Model& first, int rankCount) {
  if (first.version != abi::version)
    fail(
        "the model was compiled for version {} of the runtime, but is linked with version {}; "
        "compile the model again",
        first.version, abi::version);
  int64_t batch = selectBatchSize(first, rankCount);
  const abi::Model *best = nullptr, *baseline = &first;
  for (const abi::Model* variant = &first; variant; variant = variant->nextVariant) {
    if (variant->batch != batch) continue;
    int64_t featureCount = variant->cpuFeatures.count;
    if (featureCount < baseline->cpuFeatures.count) baseline = variant;
    if ((!best || featureCount > best->cpuFeatures.count) && listMissingFeatures(*variant).empty())
      best = variant;
  }
  if (!best)
    fail(
        "the model was compiled for {}, but this CPU lacks {}; compile on this machine, or with an "
        "older --cpu",
        baseline->cpu, listMissingFeatures(*baseline));
  abi::Model selected = *best;
  selected.file = first.file;
  return selected;
}

}  // namespace onnxc::runtime
