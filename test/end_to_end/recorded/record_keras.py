"""Records what Keras does, for test_exports.py.

Run it with tensorflow and tf2onnx installed. The files here are from Keras 3.16 on TensorFlow 2.22,
and tf2onnx 1.17.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import onnx
from keras import layers


def dense(x):
    h = layers.LayerNormalization()(layers.Dense(9, "gelu")(x))
    return layers.Dense(9, "silu")(layers.BatchNormalization()(layers.Dense(9, "relu")(h)))


def convolutional(x):
    h = layers.Conv2D(4, 3, padding="same")(layers.Rescaling(0.5, 0.1)(x))
    h = layers.MaxPool2D()(layers.ReLU()(layers.BatchNormalization()(h)))
    h = layers.ReLU(6.0)(layers.BatchNormalization()(layers.DepthwiseConv2D(2, use_bias=False)(h)))
    return layers.GlobalAveragePooling2D()(layers.Conv2D(4, 1)(h))


def lstm(x):
    return layers.LSTM(3)(layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x))


def gru(x):
    return layers.Bidirectional(layers.GRU(4))(x)


def attention(x):
    h = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x))
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(layers.Dense(6)(h)))


def export(model, through_saved_model):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        if through_saved_model:
            model.export(directory, verbose=False)
            converter = [sys.executable, "-m", "tf2onnx.convert"]
            subprocess.run([*converter, "--saved-model", directory, "--output", path], check=True)
        else:
            model.export(str(path), format="onnx", verbose=False)
        exported = onnx.load(path)
    exported.graph.ClearField("doc_string")  # It names the temporary directory.
    return np.frombuffer(exported.SerializeToString(), np.uint8)


def record(body, row, through_saved_model):
    """Two epochs of SGD at 0.05 in batches of 5, which leaves a short one."""
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(13, *row)).astype(np.float32)
    target = np.random.randint(0, 3, len(x))
    inputs = keras.Input(row, name="x")
    model = keras.Model(inputs, layers.Dense(3, "softmax")(body(inputs)))
    before = model(x)
    exported = export(model, through_saved_model)
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy", run_eagerly=True)
    model.fit(x, target, batch_size=5, epochs=2, shuffle=False, verbose=0)
    path = Path(__file__).with_name(f"keras-{body.__name__}")
    np.savez_compressed(path, model=exported, x=x, target=target, before=before, after=model(x))


if __name__ == "__main__":
    record(dense, (7,), False)
    record(convolutional, (7, 6, 3), True)
    record(lstm, (5, 3), False)
    record(gru, (5, 3), True)
    record(attention, (5, 6), False)
