/** Trains models that onnxc compiled. Needs Java 22, and --enable-native-access. */
module onnxc {
  exports onnxc;
}
