// The model descriptor, which generated code exports and the runtime reads.
// In an object file every field is eight bytes wide, so the structs are emitted as flat constants.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct onnxc_op_call;

namespace onnxc::runtime {
class Executor;
struct ExecutorOptions;
}  // namespace onnxc::runtime

namespace onnxc::abi {

inline constexpr int64_t version = 1;
inline constexpr int64_t arenaAlignment = 64;

/// The name prefix of the tensors that accumulate gradients for `Model::update`.
inline constexpr const char* accumulatorPrefix = "accumulated";
/// Optimizer state named `result.W` is saved instead of the latest value of weight W.
inline constexpr const char* resultPrefix = "result";
/// The custom function through which a distributed model sums a tensor over all ranks.
inline constexpr const char* allReduceSymbol = "onnxc_all_reduce";
inline constexpr const char* nonFiniteLossError = "the loss is not finite";
/// Raised during the update, after the step counter has advanced; the runtime decrements it.
inline constexpr const char* nonFiniteUpdateError =
    "a gradient, or the update from it, is not finite";
/// A field number that ONNX does not define. It holds a model's external data until it is saved.
inline constexpr int externalDataField = 1 << 20;
/// The metadata key of a node that stays in inference mode during training.
inline constexpr const char* inferenceModeKey = "onnxc.inference_mode";
/// The metadata key of a model's SentencePiece tokenizer, which is stored in hexadecimal.
inline constexpr const char* tokenizerKey = "onnxc.tokenizer";
/// The value under `tokenizerKey` for `--tokenizer bytes`: "bytes" in hexadecimal.
inline constexpr const char* byteTokenizer = "6279746573";
/// The metadata key of a trainer's preprocessing JSON.
inline constexpr const char* preprocessingKey = "onnxc.preparation";
/// The name prefix of the nodes that standardize input X in a saved model. The last node's output
/// is PREFIX + X.
inline constexpr const char* standardizationPrefix = "onnxc.standardized/";

template <typename T>
struct List {
  const T* items;
  int64_t count;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

/// The storage type of a tensor in the arena, whatever type the ONNX file declares.
enum class ElementType : int64_t { F32, I64, Bool };

/// The same cases, in the same order, as `layer::Role`.
enum class Role : int64_t {
  Input,
  Target,
  Output,
  Parameter,
  Frozen,
  Statistic,
  OptimizerState,
  Hyperparameter,
  Gradient,
  Constant,
  Runtime,  ///< Exchanged between the programs and the runtime, such as the step counter.
};

/// The label of an element that the loss ignores.
inline constexpr int64_t ignoredLabel = -100;

/// The valid values of a target. Labels are in [0, indexLimit) or are `ignoredLabel`.
enum class Domain : int64_t { Any, Labels, Probabilities, Weights };

/// One dimension of a tiled layout, outermost first. The sizes multiply to the element count, and
/// an element's offset is the sum of its coordinates times their strides.
struct LayoutDimension {
  int64_t size;
  int64_t stride;
};

/// A tensor of PyTorch's `state_dict` that an exporter renamed or rearranged into a weight. Its
/// elements are those that `layout` selects in the row-major weight, starting at each of `offsets`.
struct StateEntry {
  const char* name;
  List<int64_t> shape;
  List<int64_t> offsets;
  List<LayoutDimension> layout;
};

struct Tensor {
  const char* name;
  Role role;
  ElementType elementType;
  int64_t declaredType;  ///< A `TensorProto.DataType`.
  List<int64_t> shape;
  List<LayoutDimension> layout;  ///< Row-major and dense for inputs, targets and outputs.
  int64_t offset;                ///< In bytes from the start of the arena.

  /// The initial value is `initial` (row-major, as `elementType`) if it is not null, else the
  /// model file's bytes at the first of `fileOffsets` (row-major, as `declaredType`), else zero.
  const void* initial;
  List<int64_t> fileOffsets;

  /// If `indexingNode` is not null, that node requires values in [-indexLimit, indexLimit).
  const char* indexingNode;
  int64_t indexLimit;
  Domain domain;
  int64_t batchAxis;  ///< An input's axis in the ONNX graph. In `shape` it is always axis 0.

  /// Empty if a `state_dict` uses the tensor's own name and layout. Tied entries overlap.
  List<StateEntry> stateEntries;
  int64_t isOptional;  ///< A constant of the model, which a weights file may omit.
  /// The axis of `shape` along which data may be shorter, or 0. It has one size in all tensors.
  int64_t lengthAxis;
};

/// Runs tasks [begin, end) on the buffers at `arena + offsets[i]`, or for a thread-private buffer
/// at `privateMemory + offsets[i]`. Tasks write disjoint memory, and adjacent tasks share data.
using Kernel = void (*)(uint8_t* arena, const int64_t* offsets, int64_t begin, int64_t end,
                        uint8_t* privateMemory);

inline constexpr int64_t maxCustomArguments = 64;

struct CustomArgument {
  List<int64_t> shape;
  int64_t elementCount;  ///< 0 for an unused result, which has no offset.
  ElementType elementType;
};

/// The same fields as `onnxc_op_attribute`.
struct CustomAttribute {
  const char* name;
  const char* text;
  List<double> numbers;
};

/// A call to a custom operator's function. `arguments` has the inputs and then the outputs.
struct CustomCall {
  void (*function)(const onnxc_op_call*);
  List<CustomArgument> arguments;
  int64_t inputCount;
  List<CustomAttribute> attributes;
};

struct Launch {
  Kernel kernel;  ///< Null on a GPU, which looks `symbol` up in `Model::gpuKernels`.
  List<int64_t> offsets;
  int64_t taskCount;
  const char* name;
  int64_t flops;
  int64_t bytes;
  const char* symbol;
  const CustomCall* customCall;  ///< If it is not null, it runs instead of a kernel.
  /// On a CPU these run instead of a kernel: each task runs one batch tile of each in order.
  /// On a GPU they give only the name and offsets of each loop nest that the kernel fuses.
  List<Launch> subLaunches;
};

/// One kernel's PTX as a separate module, so that the driver compiles only the kernels that run.
struct GpuImage {
  const char* ptx;  ///< Null if there is no such image.
  int64_t sharedBytes;
};

struct GpuKernel {
  const char* symbol;
  GpuImage portable;  ///< For `Model::gpuCapability` and all later GPUs.
  GpuImage hopper;    ///< Preferred on sm_90, and valid only there.
};

/// Launches that run in order, each finishing before the next starts.
using Program = List<Launch>;

/// A loss and its programs. `--loss auto` emits several, and the target data selects one.
struct Objective {
  const char* loss;      ///< As `--loss` spells it; a sum joins the names with `+`.
  const Tensor* target;  ///< Of the first loss, or null. Targets of no objective are always needed.
  int64_t classCount;    ///< 0 if the target is not class labels.
  int64_t outputIndex;   ///< The output that is compared with `target`.
  const char* crossBatchDependency;  ///< As in `Model`, for a node of the loss.
  Program step;
  Program evaluate;
  Program gradients;
};

struct Model {
  int64_t version;
  const char* cpu;
  List<const char*> cpuFeatures;  ///< The features that the kernels require, by LLVM's names.
  const char* optimizer;

  /// The size of axis 0 of every input, target and output; 0 if the model has no batch axis.
  /// In a short batch the caller fills the padding rows with copies of valid ones.
  int64_t batch;
  int64_t globalBatch;               ///< With `--distributed`, the rows of all ranks; else 0.
  const char* crossBatchDependency;  ///< The node that rules out short batches, or null.

  int64_t arenaBytes;
  int64_t scratchOffset;  ///< Memory from this offset on is dead between programs.
  int64_t privateOffset;  ///< Memory from this offset on is private to the calling thread.
  List<Tensor> tensors;
  List<Objective> objectives;
  Program predict;
  Program predictRow;         ///< Predicts only the first row. It may be empty.
  Program decode;             ///< Computes `next_logits` at `position`, with the KV cache.
  Program prepack;            ///< Must run after weights are set, before any other program.
  Program forward, backward;  ///< With `--loss external`, instead of an objective's programs.
  Program update;        ///< If it is not empty, steps and `backward` only accumulate gradients.
  int64_t accumulation;  ///< Steps for each `update`; 0 if the caller decides.
  List<const char*> errorMessages;  ///< Error code N, which is 0 for success, has message N - 1.
  List<uint8_t> file;        ///< The ONNX file that saving patches. Only the first variant has it.
  const Model* nextVariant;  ///< The same model compiled for another CPU, or null.

  List<GpuKernel> gpuKernels;  ///< Empty if the kernels run on the CPU.
  int64_t gpuCapability;       ///< The minimum compute capability: 80 for sm_80.
  /// `onnxc_cuda_executor` or null. Nothing else refers to it, so CPU models link without it.
  runtime::Executor* (*createGpuExecutor)(const Model&, const runtime::ExecutorOptions&);
};

}  // namespace onnxc::abi
