// Trains the library in the first argument, saves it as the second, and prints the microseconds of
// a step. The third is the same model with --loss external, and the fourth takes sequences.
using System;
using System.Diagnostics;
using System.Linq;
using Onnxc;

static bool Fails<TException>(Action call) where TException : Exception
{
    try { call(); return false; }
    catch (TException) { return true; }
}

float[] x = [5, 0, 0, 1, 0, 5, 0, 1, 0, 0, 5, 1], scores = new float[9];
long[] labels = [2, 0, 1];
using Trainer trainer = new(args[0]), copy = new(args[0]);
trainer.Set("lr", 0.01f);
for (int step = 0; step < 200; ++step) trainer.Step<float, long>(x.AsSpan(), labels.AsSpan());
Trace.Assert(trainer.Evaluate(x, labels).Accuracy == 1);
trainer.Predict<float, float>(x.AsSpan(), scores.AsSpan());
Trace.Assert(scores[2] > scores[0] && scores[3] > scores[5]);
Trace.Assert(trainer.Tensors(Role.Input)[0].Shape is [8, 4]);
Trace.Assert(trainer.Gradients(x, labels) > 0 && trainer.Read("c", Role.Gradient)[0] != 0);

Trace.Assert(Fails<OnnxcException>(() => trainer.Step(x, new long[2])));
Trace.Assert(Fails<OnnxcException>(() => trainer.Step(x, new float[6])));
trainer.SaveCheckpoint(args[1]);
copy.LoadCheckpoint(args[1]);
trainer.Blend(copy, 1);
Trace.Assert(trainer.Read("w").SequenceEqual(copy.Read("w")));
copy.SaveOnnx(args[1]);

Console.WriteLine(Enumerable.Range(0, 300).Min(_ =>
{
    long start = Stopwatch.GetTimestamp();
    for (int step = 0; step < 1000; ++step) trainer.Step<float, long>(x.AsSpan(0, 4), labels.AsSpan(0, 1));
    return Stopwatch.GetElapsedTime(start).TotalMilliseconds;
}).ToString(System.Globalization.CultureInfo.InvariantCulture));

// The gradient of half the squared outputs is the outputs, which drives them to zero.
using Trainer external = new(args[2]);
float[] byInput = new float[12];
external.Set("lr", 0.01f);
external.Forward<float>(x.AsSpan(), scores.AsSpan());
external.Backward(scores.AsSpan(), byInput.AsSpan());
external.ZeroGradients();
Trace.Assert(byInput[11] != 0 && external.Read("c", Role.Gradient)[0] == 0);
for (int step = 0; step < 300; ++step)
{
    external.Forward(x, scores);
    external.Backward(scores);
    external.Update();
}
Trace.Assert(Math.Abs(scores[0]) < 0.01 && Fails<OnnxcException>(() => external.Backward(scores)));

using Trainer sequences = new(args[3]);
float paddedLoss = sequences.Evaluate(new long[] { 3, 0 }, new long[] { 1, 0 }, new long[] { 2, -100 }).Loss;
sequences.SetLength(1);
Trace.Assert(sequences.Evaluate(new long[] { 3 }, new long[] { 1 }, new long[] { 2 }).Loss == paddedLoss);
Trace.Assert(Fails<OnnxcException>(() => sequences.SetLength(3)));

trainer.Dispose();
Trace.Assert(Fails<ObjectDisposedException>(() => trainer.Step(x, labels)));
