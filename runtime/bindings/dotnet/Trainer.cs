// The C API of a compiled library, through function pointers.
using System.Runtime.InteropServices;
using System.Text;

namespace Onnxc;

public enum Role { Input, Target, Output, Parameter, Frozen, Statistic, OptimizerState, Hyperparameter, Gradient }

public sealed record Tensor(string Name, long[] Shape, Type Element, long Count);

public readonly record struct Score(float Loss, float Accuracy);

/// <summary>A call failed, and changed nothing.</summary>
public sealed class OnnxcException(string? message) : Exception(message);

/// <summary>
/// One set of weights and optimizer state, for one thread at a time. Values are complete rows in
/// row-major order. The calls that take spans are for models with one input and one output.
/// </summary>
public sealed unsafe class Trainer : SafeHandle
{
    const int ApiVersion = 2, Weights = 0, Checkpoint = 1;
    static readonly Type[] Elements = [typeof(float), typeof(long), typeof(bool)];

    readonly record struct Buffer(nint Data, long Bytes);
    readonly record struct Description(nint Name, nint Shape, long Rank, long Bytes, int Type);
    sealed record Function(nint Address, Tensor[] Tensors);

    readonly nint library, model, update;
    readonly Function step, evaluate, gradients, predict, forward, backward;

    public Trainer(string library, int threads = 1, long seed = 0) : base(0, ownsHandle: true)
    {
        this.library = NativeLibrary.Load(Path.GetFullPath(library));
        model = FindSymbol("model");
        if (((delegate* unmanaged<int>)FindSymbol("api_version"))() != ApiVersion)
            throw new OnnxcException($"{library} was compiled by another version of onnxc");
        Function BindFunction(string name, Role last) => new(FindSymbol(name), [.. Tensors(Role.Input), .. Tensors(last)]);
        (step, evaluate) = (BindFunction("step", Role.Target), BindFunction("evaluate", Role.Target));
        (gradients, predict) = (BindFunction("gradients", Role.Target), BindFunction("predict", Role.Output));
        (forward, update) = (BindFunction("forward", Role.Output), FindSymbol("update"));
        backward = new(FindSymbol("backward"),
                       [.. Tensors(Role.Target), .. Tensors(Role.Input).Where(input => input.Element == typeof(float))]);

        long* options = stackalloc long[] { threads, seed, 0, 0 };
        nint created;
        CheckStatus(((delegate* unmanaged<nint, long*, nint*, int>)FindSymbol("create"))(model, options, &created));
        SetHandle(created);
    }

    /// <summary>Sets the length of the sequences in later calls, from 1 to the compiled length.</summary>
    public void SetLength(long length)
    {
        using HandleScope self = new(this);
        CheckStatus(((delegate* unmanaged<nint, long, int>)FindSymbol("set_length"))(handle, length));
    }

    /// <summary>Trains on one batch or less, and returns its loss before the update.</summary>
    public float Step<TIn, TTarget>(ReadOnlySpan<TIn> input, ReadOnlySpan<TTarget> target)
        where TIn : unmanaged where TTarget : unmanaged => CallFunction(step, input, target).Loss;
    public float Step(params Array[] inputsAndTarget) => CallFunction(step, inputsAndTarget).Loss;

    public Score Evaluate<TIn, TTarget>(ReadOnlySpan<TIn> input, ReadOnlySpan<TTarget> target)
        where TIn : unmanaged where TTarget : unmanaged => CallFunction(evaluate, input, target);
    public Score Evaluate(params Array[] inputsAndTarget) => CallFunction(evaluate, inputsAndTarget);

    /// <summary>Returns the loss, and leaves the gradients for <see cref="Read"/>.</summary>
    public float Gradients(params Array[] inputsAndTarget) => CallFunction(gradients, inputsAndTarget).Loss;

    public void Predict<TIn, TOut>(ReadOnlySpan<TIn> input, Span<TOut> output)
        where TIn : unmanaged where TOut : unmanaged => CallFunction<TIn, TOut>(predict, input, output);
    public void Predict(params Array[] inputsAndOutputs) => CallFunction(predict, inputsAndOutputs);

    /// <summary>For <c>--loss external</c>: as <c>Predict</c>, but in training mode.</summary>
    public void Forward<TIn>(ReadOnlySpan<TIn> input, Span<float> output)
        where TIn : unmanaged => CallFunction<TIn, float>(forward, input, output);
    public void Forward(params Array[] inputsAndOutputs) => CallFunction(forward, inputsAndOutputs);

    /// <summary>
    /// Takes the gradient for each float output of the latest <c>Forward</c>, and adds to the
    /// parameters' gradients. Buffers for the gradient for each float input may follow.
    /// </summary>
    public void Backward(ReadOnlySpan<float> outputGradient, Span<float> inputGradient) =>
        CallFunction<float, float>(backward, outputGradient, inputGradient);
    public void Backward(params Array[] gradients) => CallFunction(backward, gradients);

    /// <summary>Applies the accumulated gradients, and clears them.</summary>
    public void Update() => CallFunction(update);
    public void ZeroGradients() => CallFunction(FindSymbol("zero_gradients"));

    public Tensor[] Tensors(Role role = Role.Parameter)
    {
        var tensors = new Tensor[((delegate* unmanaged<nint, Role, long>)FindSymbol("tensor_count"))(model, role)];
        for (long i = 0; i < tensors.Length; ++i)
        {
            Description found;
            CheckStatus(((delegate* unmanaged<nint, Role, long, Description*, int>)FindSymbol("describe"))(model, role, i, &found));
            long[] shape = new Span<long>((void*)found.Shape, (int)found.Rank).ToArray();
            tensors[i] = new(Marshal.PtrToStringUTF8(found.Name)!, shape, Elements[found.Type],
                             shape.Aggregate(1L, (a, b) => a * b));
        }
        return tensors;
    }

    public float[] Read(string name, Role role = Role.Parameter)
    {
        var values = new float[Tensors(role).FirstOrDefault(tensor => tensor.Name == name)?.Count ?? 0];
        TransferTensor("read", role, name, values);
        return values;
    }

    public void Write(string name, ReadOnlySpan<float> values, Role role = Role.Parameter) =>
        TransferTensor("write", role, name, values);

    /// <summary>Sets a hyperparameter, such as "lr".</summary>
    public void Set(string name, float value) => Write(name, [value], Role.Hyperparameter);

    /// <summary>Moves each weight this fraction of the way to the source's.</summary>
    public void Blend(Trainer source, float fraction)
    {
        using HandleScope self = new(this), other = new(source);
        CheckStatus(((delegate* unmanaged<nint, nint, float, int>)FindSymbol("blend"))(handle, source.handle, fraction));
    }

    public void SaveOnnx(string path) => TransferFile("save", Weights, path);
    public void LoadWeights(string path) => TransferFile("load", Weights, path);
    public void SaveCheckpoint(string path) => TransferFile("save", Checkpoint, path);
    public void LoadCheckpoint(string path) => TransferFile("load", Checkpoint, path);

    public override bool IsInvalid => handle == 0;

    protected override bool ReleaseHandle()
    {
        ((delegate* unmanaged<nint, void>)FindSymbol("destroy"))(handle);
        return true;
    }

    /// <summary>Keeps the instance from being destroyed during a call.</summary>
    readonly ref struct HandleScope
    {
        readonly SafeHandle owner;
        public HandleScope(SafeHandle owner)
        {
            bool taken = false;
            (this.owner = owner).DangerousAddRef(ref taken);
        }
        public void Dispose() => owner.DangerousRelease();
    }

    nint FindSymbol(string name) => NativeLibrary.GetExport(library, "onnxc_" + name);

    void CheckStatus(int status)
    {
        if (status != 0)
            throw new OnnxcException(Marshal.PtrToStringUTF8(((delegate* unmanaged<nint>)FindSymbol("last_error"))()));
    }

    static Buffer MakeBuffer(Function function, int index, Type element, nint data, long bytes)
    {
        if (index < function.Tensors.Length && function.Tensors[index] is var tensor && tensor.Element != element)
            throw new OnnxcException($"\"{tensor.Name}\" takes {tensor.Element}, not {element}");
        return new(data, bytes);
    }

    Score CallFunction<TA, TB>(Function function, ReadOnlySpan<TA> a, ReadOnlySpan<TB> b)
        where TA : unmanaged where TB : unmanaged
    {
        fixed (void* first = a, second = b)
            return CallFunction(function, [MakeBuffer(function, 0, typeof(TA), (nint)first, (long)a.Length * sizeof(TA)),
                                   MakeBuffer(function, 1, typeof(TB), (nint)second, (long)b.Length * sizeof(TB))]);
    }

    Score CallFunction(Function function, Array[] arrays)
    {
        var pins = Array.ConvertAll(arrays, array => GCHandle.Alloc(array, GCHandleType.Pinned));
        try
        {
            return CallFunction(function, arrays.Select((array, i) => MakeBuffer(function, i, array.GetType().GetElementType()!,
                pins[i].AddrOfPinnedObject(), System.Buffer.ByteLength(array))).ToArray());
        }
        finally
        {
            foreach (GCHandle pin in pins) pin.Free();
        }
    }

    Score CallFunction(Function function, ReadOnlySpan<Buffer> buffers)
    {
        using HandleScope self = new(this);
        Score score = default; // A function that takes no score ignores the extra argument.
        fixed (Buffer* first = buffers)
            CheckStatus(((delegate* unmanaged<nint, Buffer*, long, Score*, int>)function.Address)(handle, first, buffers.Length, &score));
        return score;
    }

    void CallFunction(nint function)
    {
        using HandleScope self = new(this);
        CheckStatus(((delegate* unmanaged<nint, int>)function)(handle));
    }

    void TransferTensor(string function, Role role, string name, ReadOnlySpan<float> values)
    {
        using HandleScope self = new(this);
        fixed (void* text = Encoding.UTF8.GetBytes(name + '\0'), data = values)
            CheckStatus(((delegate* unmanaged<nint, Role, void*, void*, long, int>)FindSymbol(function))(handle, role, text, data, 4L * values.Length));
    }

    void TransferFile(string function, int format, string path)
    {
        using HandleScope self = new(this);
        fixed (void* text = Encoding.UTF8.GetBytes(path + '\0'))
            CheckStatus(((delegate* unmanaged<nint, int, void*, int>)FindSymbol(function))(handle, format, text));
    }
}
