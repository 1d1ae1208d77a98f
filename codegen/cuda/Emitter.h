// The ways in which a GPU runs a nest.
#pragma once

#include "codegen/cuda/Thread.h"

namespace onnxc::cuda {

/// Spreads one nest over thread blocks.
class Emitter {
 public:
  explicit Emitter(const kernel::NestInfo& info);
  virtual ~Emitter() = default;

  /// The same on every architecture.
  virtual int64_t getBlockCount() const = 0;
  /// The block that stores a point's results, in terms of the parallel loops, where that is known.
  virtual std::optional<Index> locateBlock() const { return std::nullopt; }
  /// How many blocks a multiprocessor can hold without spilling registers, and should.
  virtual int64_t getMinBlocksPerSm() const = 0;
  /// The loads that go through tiles in shared memory, rounded to the precision of matmuls.
  virtual SmallVector<const kernel::Access*> getTiledOperands() const { return {}; }

  /// Nothing is stored unless `mayStore`. `buffers` has a pointer for each of the nest's.
  void emit(KernelBuilder& kernel, ValueRange buffers, Value block, Value mayStore) const;

 protected:
  virtual void emitBlock(Thread& thread, const Index& block, Value mayStore) const = 0;
  void setVectorLoop(int64_t loop, int64_t lanes);

  const kernel::NestInfo& info;
  Tiling tiling;
};

/// The first of those below that suits the nest.
std::unique_ptr<Emitter> createEmitter(const kernel::NestInfo& info, Precision precision);

/// For a nest with a `kernel.contract`.
std::unique_ptr<Emitter> createAttentionEmitter(const kernel::NestInfo& info, Precision precision);
/// Each block computes a tile of a matmul through shared memory. Null if the nest is no matmul, or
/// too thin to gain from that.
std::unique_ptr<Emitter> createMatmulEmitter(const kernel::NestInfo& info, Precision precision);
/// For a nest whose store combines.
std::unique_ptr<Emitter> createScatterEmitter(const kernel::NestInfo& info);
/// Each point of the parallel loops goes to a group of threads, which share its serial loops.
std::unique_ptr<Emitter> createReductionEmitter(const kernel::NestInfo& info);

}  // namespace onnxc::cuda
