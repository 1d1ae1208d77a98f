// Learns from a stream, one example at a time, and adapts when the labeling rule changes.
// The argument is a library with 4 inputs and 3 classes, compiled with --loss cross-entropy.
import java.nio.file.Path
import kotlin.random.Random
import onnxc.Trainer

fun FloatArray.argmaxOfFirst(count: Int) = (0..<count).maxBy { this[it] }

fun main(arguments: Array<String>) {
  val random = Random(0)
  Trainer(Path.of(arguments[0])).use { trainer ->
    trainer.set("lr", 0.01f)
    for (shift in 0..1) {
      val isCorrect = List(5000) {
        val features = FloatArray(4) { 5 * random.nextFloat() }
        val scores = FloatArray(3)
        trainer.predict(features, scores)

        val label = (features.argmaxOfFirst(3) + shift) % 3
        trainer.step(features, longArrayOf(label.toLong()))
        scores.argmaxOfFirst(3) == label
      }
      val (early, late) = listOf(isCorrect.take(100), isCorrect.takeLast(100)).map { it.count { right -> right } }
      println("rule $shift: $early of the first 100 right, $late of the last 100")
      check(late >= 80)
    }
  }
}
