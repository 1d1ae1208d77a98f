package onnxc;

/** A call failed, and changed nothing. */
public final class OnnxcException extends RuntimeException {
  private static final long serialVersionUID = 1;

  OnnxcException(String message) {
    super(message);
  }
}
