"""Writes an untrained classifier of 8x8 digits, as any framework's exporter would."""

import sys

import numpy as np
import onnx

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
digits (float[rows, 1, 8, 8] pixels) => (float[rows, 10] scores) {
  [conv] features = Conv <pads = [1, 1, 1, 1]> (pixels, conv_weight, conv_bias)
  [relu] active = Relu (features)
  [pool] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
  [flatten] flat = Flatten (pooled)
  [dense] scores = Gemm <transB = 1> (flat, dense_weight, dense_bias)
}
"""
LAYERS = {"conv": (32, 1, 3, 3), "dense": (10, 32 * 4 * 4)}


def main(path: str) -> None:
    model = onnx.parser.parse_model(MODEL)
    random = np.random.default_rng(0)
    for layer, shape in LAYERS.items():
        bound = np.prod(shape[1:]) ** -0.5  # PyTorch's default.
        for name, size in [("weight", shape), ("bias", shape[:1])]:
            values = random.uniform(-bound, bound, size).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{layer}_{name}"))
    onnx.save(model, path)


if __name__ == "__main__":
    main(sys.argv[1])
