package onnxc;

import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_FLOAT;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.SymbolLookup;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * One set of weights and optimizer state. Values are row-major arrays of whole rows: float[],
 * long[], or byte[] for booleans, as each tensor's type says.
 */
public final class Trainer implements AutoCloseable {
  public record Tensor(String name, List<Long> shape, Class<?> type, long bytes) {}

  public record Score(float loss, float accuracy) {}

  private static final int API_VERSION = 2, WEIGHTS = 0, CHECKPOINT = 1;
  private static final List<Class<?>> TYPES = List.of(float[].class, long[].class, byte[].class);

  private final Arena arena = Arena.ofAuto();
  private final MemorySegment score = arena.allocate(JAVA_FLOAT, 2);
  private final SymbolLookup library;
  private final MemorySegment model, updater;
  private final Call step, evaluate, gradients, predict, forward, backward;
  private MemorySegment instance;

  public Trainer(Path library) {
    this(library, 1, 0);
  }

  public Trainer(Path library, int threads, long seed) {
    this.library = SymbolLookup.libraryLookup(library, Arena.global());
    model = findSymbol("model");
    if (Native.call(() -> (int) Native.VERSION.invokeExact(findSymbol("api_version"))) != API_VERSION)
      throw new OnnxcException(library + " was compiled by another version of onnxc");
    updater = findSymbol("update");
    List<Tensor> inputs = tensors(Role.INPUT), targets = tensors(Role.TARGET);
    step = new Call("step", inputs, targets);
    evaluate = new Call("evaluate", inputs, targets);
    gradients = new Call("gradients", inputs, targets);
    predict = new Call("predict", inputs, tensors(Role.OUTPUT));
    forward = new Call("forward", inputs, tensors(Role.OUTPUT));
    backward = new Call("backward", targets,
        inputs.stream().filter(input -> input.type() == float[].class).toList());

    MemorySegment options = arena.allocateFrom(JAVA_LONG, threads, seed, 0, 0);
    MemorySegment created = arena.allocate(ADDRESS);
    checkStatus(() -> (int) Native.CREATE.invokeExact(findSymbol("create"), model, options, created));
    instance = created.get(ADDRESS, 0);
  }

  /** Sets the length of the sequences in later calls, from 1 to the compiled length. */
  public synchronized void setLength(long length) {
    checkStatus(() -> (int) Native.SET_LENGTH.invokeExact(findSymbol("set_length"), instance, length));
  }

  /** Trains on one batch or less, and returns its loss before the update. */
  public synchronized float step(Object... inputsAndTarget) {
    return step.runWithScore(inputsAndTarget).loss();
  }

  public synchronized Score evaluate(Object... inputsAndTarget) {
    return evaluate.runWithScore(inputsAndTarget);
  }

  /** Returns the loss, and leaves the gradients for {@link #read}. */
  public synchronized float gradients(Object... inputsAndTarget) {
    return gradients.runWithScore(inputsAndTarget).loss();
  }

  /** Fills the arrays that follow the inputs. */
  public synchronized void predict(Object... inputsAndOutputs) {
    predict.runWithOutputs(inputsAndOutputs);
  }

  /** For {@code --loss external}: as {@link #predict}, but in training mode. */
  public synchronized void forward(Object... inputsAndOutputs) {
    forward.runWithOutputs(inputsAndOutputs);
  }

  /**
   * Takes the gradient for each float output of the latest {@link #forward}, and adds to the
   * parameters' gradients. Arrays for the gradient for each float input may follow.
   */
  public synchronized void backward(Object... gradients) {
    backward.runWithOutputs(gradients);
  }

  /** Applies the accumulated gradients, and clears them. */
  public synchronized void update() {
    checkStatus(() -> (int) Native.INSTANCE_ONLY.invokeExact(updater, instance));
  }

  public synchronized void zeroGradients() {
    checkStatus(() -> (int) Native.INSTANCE_ONLY.invokeExact(findSymbol("zero_gradients"), instance));
  }

  public List<Tensor> tensors(Role role) {
    List<Tensor> tensors = new ArrayList<>();
    MemorySegment found = Arena.ofAuto().allocate(JAVA_LONG, 5);
    int code = role.ordinal();
    long count = Native.call(() -> (long) Native.COUNT.invokeExact(findSymbol("tensor_count"), model, code));
    while (tensors.size() < count) {
      long index = tensors.size();
      checkStatus(() -> (int) Native.DESCRIBE.invokeExact(findSymbol("describe"), model, code, index, found));
      MemorySegment shape = found.get(ADDRESS, 8).reinterpret(8 * found.get(JAVA_LONG, 16));
      tensors.add(new Tensor(readString(found.get(ADDRESS, 0)),
          Arrays.stream(shape.toArray(JAVA_LONG)).boxed().toList(),
          TYPES.get(found.get(JAVA_INT, 32)), found.get(JAVA_LONG, 24)));
    }
    return tensors;
  }

  public float[] read(Role role, String name) {
    long bytes = tensors(role).stream().filter(tensor -> tensor.name().equals(name))
        .mapToLong(Tensor::bytes).sum();
    return transferTensor("read", role, name, new float[(int) (bytes / Float.BYTES)]);
  }

  public void write(Role role, String name, float... values) {
    transferTensor("write", role, name, values);
  }

  /** Sets a hyperparameter, such as "lr". */
  public void set(String name, float value) {
    write(Role.HYPERPARAMETER, name, value);
  }

  /** Moves each weight this fraction of the way to those of a source that is not in use. */
  public synchronized void blend(Trainer source, float fraction) {
    checkStatus(() -> (int) Native.BLEND.invokeExact(findSymbol("blend"), instance, source.instance, fraction));
  }

  public void saveOnnx(Path path) {
    transferFile("save", WEIGHTS, path);
  }

  public void loadWeights(Path path) {
    transferFile("load", WEIGHTS, path);
  }

  public void saveCheckpoint(Path path) {
    transferFile("save", CHECKPOINT, path);
  }

  public void loadCheckpoint(Path path) {
    transferFile("load", CHECKPOINT, path);
  }

  @Override
  public synchronized void close() {
    Native.call(() -> Native.DESTROY.invoke(findSymbol("destroy"), instance));
    instance = MemorySegment.NULL;
  }

  private synchronized float[] transferTensor(String function, Role role, String name, float[] values) {
    try (Arena scratch = Arena.ofConfined()) {
      MemorySegment data = scratch.allocateFrom(JAVA_FLOAT, values);
      checkStatus(() -> (int) Native.TRANSFER.invokeExact(
          findSymbol(function), instance, role.ordinal(), scratch.allocateFrom(name), data, data.byteSize()));
      return data.toArray(JAVA_FLOAT);
    }
  }

  private synchronized void transferFile(String function, int format, Path path) {
    try (Arena scratch = Arena.ofConfined()) {
      MemorySegment name = scratch.allocateFrom(path.toString());
      checkStatus(() -> (int) Native.FILE.invokeExact(findSymbol(function), instance, format, name));
    }
  }

  private MemorySegment findSymbol(String name) {
    return library.find("onnxc_" + name).orElseThrow(() -> new OnnxcException("not an onnxc library"));
  }

  private void checkStatus(Native.Call<Integer> call) {
    if (Native.call(call) != 0)
      throw new OnnxcException(
          readString(Native.call(() -> (MemorySegment) Native.LAST_ERROR.invokeExact(findSymbol("last_error")))));
  }

  private static String readString(MemorySegment pointer) {
    return pointer.reinterpret(Long.MAX_VALUE).getString(0);
  }

  /** A function that takes buffers. Java's arrays move, so they are copied to memory that does not. */
  private final class Call {
    private final MemorySegment function, buffers;
    private final List<Tensor> tensors = new ArrayList<>();
    private final int inputs;
    private final MemorySegment[] copies;

    Call(String name, List<Tensor> first, List<Tensor> others) {
      function = findSymbol(name);
      inputs = first.size();
      tensors.addAll(first);
      tensors.addAll(others);
      buffers = arena.allocate(JAVA_LONG, 2L * tensors.size());
      copies = tensors.stream().map(tensor -> arena.allocate(tensor.bytes(), 8)).toArray(MemorySegment[]::new);
    }

    Score runWithScore(Object[] arrays) {
      stageArrays(arrays, arrays.length);
      checkStatus(() -> (int) Native.SCORE.invokeExact(function, instance, buffers, (long) arrays.length, score));
      return new Score(score.get(JAVA_FLOAT, 0), score.get(JAVA_FLOAT, 4));
    }

    void runWithOutputs(Object[] arrays) {
      stageArrays(arrays, inputs);
      checkStatus(() -> (int) Native.RUN.invokeExact(function, instance, buffers, (long) arrays.length));
      for (int i = inputs; i < arrays.length; ++i) {
        MemorySegment output = viewArray(arrays[i], tensors.get(i));
        MemorySegment.copy(copies[i], 0, output, 0, output.byteSize());
      }
    }

    private void stageArrays(Object[] arrays, int inputCount) {
      if (arrays.length > copies.length)
        throw new OnnxcException("the call takes " + copies.length + " arrays, not " + arrays.length);
      for (int i = 0; i < arrays.length; ++i) {
        MemorySegment values = viewArray(arrays[i], tensors.get(i));
        if (values.byteSize() > copies[i].byteSize())
          throw new OnnxcException(tensors.get(i).name() + " has more values than a batch");
        if (i < inputCount) copies[i].copyFrom(values);
        buffers.setAtIndex(ADDRESS, 2L * i, copies[i]);
        buffers.setAtIndex(JAVA_LONG, 2L * i + 1, values.byteSize());
      }
    }

    private static MemorySegment viewArray(Object array, Tensor tensor) {
      if (!tensor.type().isInstance(array))
        throw new OnnxcException(tensor.name() + " takes a " + tensor.type().getSimpleName());
      return array instanceof float[] floats ? MemorySegment.ofArray(floats)
          : array instanceof long[] longs ? MemorySegment.ofArray(longs)
          : MemorySegment.ofArray((byte[]) array);
    }
  }
}
