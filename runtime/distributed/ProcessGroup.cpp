// Initializes and finalizes an MPI job, and defines the all-reduce that compiled code calls.
#include "runtime/distributed/ProcessGroup.h"

#include <sched.h>

#include <cstdlib>

#include "runtime/api/onnxc_op.h"
#include "runtime/cpu/CoreCount.h"
#include "runtime/distributed/NcclAllReducer.h"
#include "runtime/host/Error.h"

namespace onnxc::runtime {

/// Divides each core among the ranks whose affinity masks include it, and returns this rank's sum.
static int countCoresForRank(Mpi& mpi) {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  std::vector<float> rankCounts(CPU_SETSIZE);
  for (int core = 0; core < CPU_SETSIZE; ++core) rankCounts[core] = CPU_ISSET(core, &mask);
  mpi.allReduceOverHost(rankCounts);
  double coreCount = 1e-6;  // So that a sum of thirds does not round down.
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &mask)) coreCount += 1.0 / rankCounts[core];
  return static_cast<int>(coreCount);
}

ProcessGroup& getProcessGroup() {
  static ProcessGroup group;
  return group;
}

void ProcessGroup::joinJob(const abi::Model& model) {
  if (model.globalBatch == 0) return;
  if (Mpi::wasLaunched()) mpi = std::make_unique<Mpi>();
  // Without a working MPI, each process would train alone and write the same files.
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* processCount = std::getenv(variable);
    if (!processCount) continue;
    if (getRankCount() == 1 && std::strtol(processCount, nullptr, 10) > 1)
      fail(
          "{} is {}, but MPI did not connect this process to the others; use the MPI library's own "
          "mpirun, or srun with --mpi=pmi2 or --mpi=pmix",
          variable, processCount);
    return;
  }
}

int ProcessGroup::finalize(int status) {
  if (status != 0 && getRankCount() > 1) mpi->abort(status);
  gpuAllReducer.reset();
  if (mpi) mpi->finalize();
  return status;
}

ExecutorOptions ProcessGroup::assignResources(ExecutorOptions options) const {
  if (getRankCount() == 1) return options;
  int coreCount = std::min(countCoresForRank(*mpi), readCpuQuota() / mpi->localRankCount);
  if (options.threads == 0) options.threads = std::max(coreCount, 1);
  options.rank = mpi->rank;
  options.rankCount = mpi->rankCount;
  options.gpu = mpi->localRank;
  return options;
}

void ProcessGroup::connectRanks(const abi::Model& model) {
  if (getRankCount() == 1) return;
  if (model.createGpuExecutor) gpuAllReducer = createNcclAllReducer(model, *mpi);
  allReducer = gpuAllReducer ? gpuAllReducer.get() : mpi.get();
}

void ProcessGroup::requireSame(const char* description,
                               std::span<const std::string_view> contents) {
  if (getRankCount() == 1) return;
  uint64_t hash = 0;
  for (std::string_view item : contents) hash = 31 * hash + std::hash<std::string_view>()(item);
  auto localHash = static_cast<int64_t>(hash >> 1);
  if (allReduceMin(localHash) != -allReduceMin(-localHash))
    fail("the ranks do not all have the same {}; give every rank the same command and files",
         description);
}

}  // namespace onnxc::runtime

/// Named by `abi::allReduceSymbol`.
extern "C" [[gnu::visibility("default")]] void onnxc_all_reduce(const onnxc_op_call* call) {
  using namespace onnxc::runtime;
  std::span values(static_cast<const float*>(call->inputs[0].data), call->inputs[0].size);
  auto* result = static_cast<float*>(call->outputs[0].data);
  if (AllReducer* allReducer = getProcessGroup().allReducer)
    allReducer->allReduce(values, result, call->stream);
  else if (call->stream)
    copyOnGpu(values, result, call->stream);
  else
    std::ranges::copy(values, result);
}
