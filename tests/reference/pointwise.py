"""Each pointwise mode, on float64 arrays."""

import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])
_erfc = np.vectorize(math.erfc, otypes=[float])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gated(x, gate):
    """x * gate, with the limit 0 where an infinite x meets a shut gate."""
    return np.where(gate == 0, 0, x * gate)


def relu(x, relu_lower_clip=0.0, relu_upper_clip=math.inf, relu_slope=0.0):
    below = relu_lower_clip + _gated(x - relu_lower_clip, relu_slope)
    return np.minimum(np.where(x < relu_lower_clip, below, x), relu_upper_clip)


def gelu(x):
    return _gated(x, _erfc(-x / math.sqrt(2)) / 2)


def gelu_tanh(x):
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return _gated(x, sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def swish(x, swish_beta=1.0):
    return _gated(x, sigmoid(swish_beta * x))


def elu(x, elu_alpha=1.0):
    return np.where(x > 0, x, elu_alpha * np.expm1(x))


def softplus(x, softplus_beta=1.0):
    return np.logaddexp(0, softplus_beta * x) / softplus_beta


UNARY = {
    "identity": np.positive,
    "neg": np.negative,
    "abs": np.abs,
    "reciprocal": np.reciprocal,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "erf": _erf,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "swish": swish,
    "elu": elu,
    "softplus": softplus,
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
}
PREDICATES = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
}
