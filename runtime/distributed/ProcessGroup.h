// The processes of a data-parallel run. An ordinary run has one.
#pragma once

#include <memory>
#include <string_view>

#include "runtime/distributed/Mpi.h"
#include "runtime/host/Executor.h"

namespace onnxc::runtime {

class ProcessGroup {
 public:
  /// Initializes MPI if the model is --distributed and a launcher started the process.
  void joinJob(const abi::Model& model);
  /// Makes every later all-reduce return this rank's own values.
  void disconnect() { allReducer = nullptr; }
  /// A nonzero `status` aborts the other ranks too. Returns `status`.
  int finalize(int status);

  int getRank() const { return mpi ? mpi->rank : 0; }
  int getRankCount() const { return mpi ? mpi->rankCount : 1; }
  /// The leader alone writes files and shows progress.
  bool isLeader() const { return getRank() == 0; }
  /// Adds this rank's share of the batch, of the machine's cores, and of its GPUs to `options`.
  ExecutorOptions assignResources(ExecutorOptions options) const;

  // Collective calls, which every rank must make.
  void connectRanks(const abi::Model& model);
  int64_t allReduceMin(int64_t value) {
    return getRankCount() > 1 ? mpi->allReduceMin(value) : value;
  }
  bool isTrueOnAnyRank(bool condition) { return allReduceMin(!condition) == 0; }
  /// Fails unless `contents` are the same on every rank.
  void requireSame(const char* description, std::span<const std::string_view> contents);

  AllReducer* allReducer = nullptr;  ///< Null unless connected.

 private:
  std::unique_ptr<Mpi> mpi;
  std::unique_ptr<AllReducer> gpuAllReducer;
};

/// A singleton, since compiled code calls into it by symbol name.
ProcessGroup& getProcessGroup();

}  // namespace onnxc::runtime
