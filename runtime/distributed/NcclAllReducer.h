// All-reduce in GPU memory through NCCL, which is loaded at run time.
#pragma once

#include <memory>

#include "runtime/abi/Abi.h"
#include "runtime/distributed/Mpi.h"

namespace onnxc::runtime {

/// A collective call. MPI only distributes NCCL's unique id.
std::unique_ptr<AllReducer> createNcclAllReducer(const abi::Model& model, Mpi& mpi);

/// The all-reduce for a single rank.
void copyOnGpu(std::span<const float> values, float* result, void* stream);

}  // namespace onnxc::runtime
