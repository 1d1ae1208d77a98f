"""The polynomial approximations of transcendental functions, against float64."""

import math

import numpy as np
import pytest
from small_models import build

SPECIAL = [0, np.inf, -np.inf, np.nan]
COUNT = 4096
ULP = 2.0**-23


def add_negatives(least, most):
    return np.geomspace(least, most, COUNT) * np.resize([1, -1], COUNT)


@pytest.mark.parametrize(
    ("op", "reference", "inputs", "floor"),
    [
        # Results under 2e-38, which is about the smallest normal float, become zero.
        ("Exp", np.exp, np.linspace(-110, 95, COUNT), 2e-38),
        ("Log", np.log, add_negatives(1e-37, 1e38), 0),
        ("Tanh", np.tanh, add_negatives(1e-30, 50), 0),
        ("Erf", np.vectorize(math.erf), add_negatives(1e-30, 50), 0),
        # Near a root, the error of a large angle's reduction is absolute.
        ("Sin", np.sin, add_negatives(1e-30, 1e7), 1e-8),
        ("Cos", np.cos, add_negatives(1e-30, 1e7), 1e-8),
    ],
)
def test_error_is_within_four_ulp(compile_model, op, reference, inputs, floor):
    x = np.concatenate([inputs, SPECIAL]).astype(np.float32)[None]
    model = build(f"f (float[1, {x.size}] x) => (float[1, {x.size}] y) {{ y = {op} (x) }}")
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64)).astype(np.float32)
    actual = compile_model(model, "--loss", "none").predict({"x": x})["y"]
    np.testing.assert_allclose(actual, expected, rtol=4 * ULP, atol=floor)


@pytest.mark.parametrize("cpu", ["native", "x86-64"])
@pytest.mark.parametrize(("op", "least"), [("Tanh", -1), ("Erf", -1), ("Sigmoid", 0), ("Elu", -1)])
def test_saturated_function_is_exactly_at_its_limit(compile_model, op, least, cpu):
    """Or else its gradient, which is computed from its value, would not be 0."""
    x = add_negatives(110, 1e30).astype(np.float32)[None]
    model = build(f"f (float[1, {x.size}] x) => (float[1, {x.size}] y) {{ y = {op} (x) }}")
    actual = compile_model(model, "--loss", "none", "--cpu", cpu).predict({"x": x})["y"]
    np.testing.assert_array_equal(actual, np.where(x < 0, least, x if op == "Elu" else 1))


@pytest.mark.parametrize("cpu", ["native", "x86-64"])
def test_tanh_is_correctly_rounded_near_limits(compile_model, cpu):
    """There, each ulp of the value is a large part of the gradient."""
    x = add_negatives(3, 12).astype(np.float32)[None]
    model = build(f"f (float[1, {x.size}] x) => (float[1, {x.size}] y) {{ y = Tanh (x) }}")
    actual = compile_model(model, "--loss", "none", "--cpu", cpu).predict({"x": x})["y"]
    np.testing.assert_allclose(actual, np.tanh(x.astype(np.float64)), 0, 0.8 * ULP)
