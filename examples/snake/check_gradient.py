"""Compares a library's gradients with finite differences: check_gradient.py libwave.so"""

import sys

import numpy as np
import onnxc

STEP = 1e-2  # In float32, a smaller step drowns in rounding.
TOLERANCE = 1e-2


def main(library: str) -> int:
    trainer = onnxc.Trainer(library)
    x = np.linspace(-2, 2, 16, dtype=np.float32).reshape(-1, 1)
    target = np.sin(3 * x)
    worst = 0.0
    for name, gradient in trainer.gradients(x, target).items():
        weights = trainer.read(name)
        estimate = np.zeros_like(gradient)
        for index in np.ndindex(weights.shape):
            for sign in (1, -1):
                moved = weights.copy()
                moved[index] += sign * STEP
                trainer.write(name, moved)
                estimate[index] += sign * trainer.evaluate(x, target).loss / (2 * STEP)
        trainer.write(name, weights)
        error = float(np.linalg.norm(gradient - estimate) / np.linalg.norm(estimate))
        print(f"{name}: off by {error:.2%}")
        worst = max(worst, error)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
