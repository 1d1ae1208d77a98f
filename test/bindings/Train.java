// Trains the library in the first argument, saves it as the second, and prints the microseconds of
// a step. The third is the same model with --loss external, and the fourth takes sequences.
// Run with assertions on.
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import onnxc.OnnxcException;
import onnxc.Role;
import onnxc.Trainer;

public class Train {
  static boolean fails(Runnable call) {
    try {
      call.run();
      return false;
    } catch (OnnxcException expected) {
      return true;
    }
  }

  static void printStepTime(Trainer trainer) {
    float[] x = {5, 0, 0, 1};
    long[] label = {2};
    long least = Long.MAX_VALUE;
    for (int round = 0; round < 300; ++round) {
      long start = System.nanoTime();
      for (int step = 0; step < 1000; ++step) trainer.step(x, label);
      least = Math.min(least, System.nanoTime() - start);
    }
    System.out.println(least / 1e6);
  }

  /** The gradient of half the squared outputs is the outputs, which drives them to zero. */
  static void shrinkOutputs(Trainer trainer, float[] x) {
    float[] y = new float[9], byInput = new float[12];
    trainer.set("lr", 0.01f);
    trainer.forward(x, y);
    trainer.backward(y, byInput);
    trainer.zeroGradients();
    assert byInput[11] != 0 && trainer.read(Role.GRADIENT, "c")[0] == 0;
    for (int step = 0; step < 300; ++step) {
      trainer.forward(x, y);
      trainer.backward(y);
      trainer.update();
    }
    assert Math.abs(y[0]) < 0.01 && fails(() -> trainer.backward(y));
  }

  static void checkShortSequence(Trainer trainer) {
    float loss = trainer.evaluate(new long[] {3, 0}, new long[] {1, 0}, new long[] {2, -100}).loss();
    trainer.setLength(1);
    assert trainer.evaluate(new long[] {3}, new long[] {1}, new long[] {2}).loss() == loss;
    assert fails(() -> trainer.setLength(3));
  }

  public static void main(String[] arguments) {
    float[] x = {5, 0, 0, 1, 0, 5, 0, 1, 0, 0, 5, 1}, scores = new float[9];
    long[] labels = {2, 0, 1};
    Path library = Path.of(arguments[0]), saved = Path.of(arguments[1]);
    Trainer trainer = new Trainer(library), copy = new Trainer(library);
    trainer.set("lr", 0.01f);
    for (int step = 0; step < 200; ++step) trainer.step(x, labels);
    assert trainer.evaluate(x, labels).accuracy() == 1;
    trainer.predict(x, scores);
    assert scores[2] > scores[0] && scores[3] > scores[5];
    assert trainer.tensors(Role.INPUT).get(0).shape().equals(List.of(8L, 4L));
    assert trainer.gradients(x, labels) > 0 && trainer.read(Role.GRADIENT, "c")[0] != 0;

    assert fails(() -> trainer.step(x, new long[2])) && fails(() -> trainer.step(x, new float[6]));
    assert fails(() -> trainer.predict(new float[400], new float[300])) && fails(() -> trainer.step(x));
    trainer.saveCheckpoint(saved);
    copy.loadCheckpoint(saved);
    trainer.blend(copy, 1);
    assert Arrays.equals(trainer.read(Role.PARAMETER, "w"), copy.read(Role.PARAMETER, "w"));
    copy.saveOnnx(saved);
    printStepTime(trainer);
    shrinkOutputs(new Trainer(Path.of(arguments[2])), x);
    checkShortSequence(new Trainer(Path.of(arguments[3])));
    trainer.close();
    assert fails(() -> trainer.step(x, labels));
  }
}
