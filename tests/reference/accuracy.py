"""The accuracy rule.

A result is compared with a float64 reference by its largest error and its RMS error. Each may be at
most twice that of a baseline, plus one unit in the last place of the reference's largest and RMS
value respectively.
"""

import dataclasses
import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

# What attention with FP8 queries is held to instead.
FP8_RELATIVE_RMS_ERROR = 0.06


@dataclasses.dataclass(frozen=True)
class Accuracy:
    max_error: float
    max_bound: float
    rms_error: float
    rms_bound: float
    worst: str  # Where the largest error is, and the values there.

    @property
    def ok(self) -> bool:
        return self.max_error <= self.max_bound and self.rms_error <= self.rms_bound

    def __str__(self) -> str:
        return (
            f"largest error {self.max_error:.3g} (bound {self.max_bound:.3g}), "
            f"RMS error {self.rms_error:.3g} (bound {self.rms_bound:.3g})"
        )


def ulp(value: float, dtype: Any) -> float:
    """The spacing of a float type's numbers around `value`."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    exponent = math.frexp(value)[1] - 1 if value else int(info.minexp)
    return 2.0 ** (max(exponent, int(info.minexp)) - int(info.nmant))


def _rms(values: NDArray[np.float64]) -> float:
    largest = _largest(values)
    if not 0 < largest < math.inf:
        return largest
    return largest * math.sqrt(np.mean(np.square(values / largest)))


def _largest(values: NDArray[np.float64]) -> float:
    return float(np.abs(values).max(initial=0))


def _errors(values: NDArray[Any], reference: NDArray[np.float64]) -> NDArray[np.float64]:
    """Infinite where a NaN or an infinity is not the reference's, rounded to the values' type."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        rounded = reference.astype(values.dtype).astype(np.float64)
        agree = (wide == rounded) | (np.isnan(wide) & np.isnan(rounded))
        finite = np.isfinite(wide) & np.isfinite(reference)
        return np.where(finite, np.abs(wide - reference), np.where(agree, 0.0, np.inf))


def measure(
    actual: NDArray[Any],
    reference: ArrayLike,
    baseline: ArrayLike | None = None,
    *,
    sum_length: int | None = None,
) -> Accuracy:
    """Works out both figures and their bounds.

    Args:
        actual: In the type that it was computed in.
        reference: In float64, from the same rounded inputs.
        baseline: The plain formula with float32 accumulators and every intermediate rounded to the
            input type; for a model, `transformers` in the same type.
        sum_length: For float32 and float64, where the order of a sum decides the error. The
            baseline's error is then at least that of so many roundings in a random walk.
    """
    expected = np.asarray(reference).astype(np.float64)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape}; expected {expected.shape}")
    finite = expected[np.isfinite(expected)]
    largest, typical = _largest(finite), _rms(finite)

    baseline_max = baseline_rms = 0.0
    if baseline is not None:
        # Where the baseline itself overflows, it excuses nothing.
        baseline_errors = np.nan_to_num(_errors(np.asarray(baseline), expected), posinf=0)
        baseline_max, baseline_rms = _largest(baseline_errors), _rms(baseline_errors)
    if sum_length is not None:
        sum_type = np.float64 if actual.dtype == np.float64 else np.float32
        drift = math.sqrt(sum_length) * ulp(1, sum_type) / 2
        baseline_max = max(baseline_max, drift * largest)
        baseline_rms = max(baseline_rms, drift * typical)

    errors = _errors(actual, expected)
    max_bound = 2 * baseline_max + ulp(largest, actual.dtype)
    rms_bound = 2 * baseline_rms + ulp(typical, actual.dtype)
    worst = _describe_worst(actual, expected, errors, max_bound) if errors.size else ""
    return Accuracy(_largest(errors), max_bound, _rms(errors), rms_bound, worst)


def _describe_worst(
    actual: NDArray[Any], expected: NDArray[np.float64], errors: NDArray[np.float64], bound: float
) -> str:
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    text = f"worst at {list(index)}: got {float(actual[index]):.9g}, expected {expected[index]:.9g}"
    beyond = np.argwhere(errors > bound)
    if len(beyond):
        text += (
            f"; {len(beyond)} of {errors.size} elements are beyond the bound, between "
            f"{beyond.min(axis=0).tolist()} and {beyond.max(axis=0).tolist()}"
        )
    return text


def assert_accurate(
    actual: NDArray[Any],
    reference: ArrayLike,
    baseline: ArrayLike | None = None,
    *,
    sum_length: int | None = None,
    label: object = "",
) -> None:
    """Fails unless the rule holds. Takes the arguments of `measure`, and what to call the case."""
    __tracebackhide__ = True
    accuracy = measure(actual, reference, baseline, sum_length=sum_length)
    if not accuracy.ok:
        raise AssertionError(
            f"{actual.dtype} {list(actual.shape)}: {accuracy}\n{accuracy.worst}\n{label}"
        )
