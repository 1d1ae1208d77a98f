// MPI, loaded at run time so that a trainer starts without it and works with MPICH and Open MPI.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/distributed/AllReducer.h"

namespace onnxc::runtime {

/// A call that fails ends the job with MPI's own message.
class Mpi : public AllReducer {
 public:
  /// Whether mpirun or Slurm started this process.
  static bool wasLaunched();

  Mpi();
  void finalize();
  /// Terminates every rank.
  void abort(int status);

  int64_t allReduceMin(int64_t value);
  /// An in-place all-reduce over the ranks on this machine.
  void allReduceOverHost(std::span<float> values);
  /// Sends rank 0's `bytes` to every rank.
  void broadcast(std::span<uint8_t> bytes);

  void allReduce(std::span<const float> values, float* result, void*) override;
  void startAllReduce(std::span<float> values, void*) override;
  void pollRequests() override;
  void waitForRequests(void*) override;

  int rank = 0, rankCount = 1;
  int localRank = 0, localRankCount = 1;  ///< Among those on this machine.

 private:
  /// MPICH's handles are ints and Open MPI's are pointers, and one register passes either.
  using Handle = intptr_t;
  struct Constants {
    Handle world, floats, int64s, bytes, add, min, noInfo, inPlace, noStatus;
    int sharedMemory;
  };

  Constants findConstants() const;
  void* findSymbol(const char* name) const;
  template <typename... Arguments>
  static void callFunction(void* function, Arguments... arguments) {
    reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  void* library;
  const Constants constants = findConstants();
  void *allReduceFunction = findSymbol("MPI_Allreduce"),
       *asyncAllReduceFunction = findSymbol("MPI_Iallreduce");
  void *testFunction = findSymbol("MPI_Test"), *waitFunction = findSymbol("MPI_Wait");
  Handle host = 0;  ///< The communicator of the ranks on this machine.
  std::vector<Handle> requests;
  size_t finishedCount = 0;
};

}  // namespace onnxc::runtime
