"""Training of Gaussian kernels to predict the residuals of an additive model.

Each kernel has its own center and its own precision on each coordinate, so it can ignore the coordinates that are
irrelevant near its center. Both are trained with Adam (Kingma and Ba 2015) on the squared error, in float32.
"""

from typing import NamedTuple

import numpy as np

_STEP_COUNT = 400
_MIN_STEP_COUNT = 40
_MAX_EPOCHS = 30
_BATCH_ROW_COUNT = 256
_VALIDATION_INTERVAL = 50  # steps
_LEARNING_RATE = 0.03
_INITIAL_ACTIVATION = 0.01  # the expected mean kernel value
_TOTAL_PRECISIONS = np.geomspace(0.5, 20, 33)  # the candidates for the initial sum over the coordinates
_INITIAL_LOG_PRECISION_SD = 1.0
_MIN_EXPONENT = -30.0
_FIRST_MOMENT_DECAY = 0.9
_SECOND_MOMENT_DECAY = 0.99


class _Parameters(NamedTuple):
    centers: np.ndarray  # (n_centers, n_coordinates)
    log_precisions: np.ndarray  # (n_centers, n_coordinates)
    shared_log_precisions: np.ndarray  # (n_coordinates,) added to each row of `log_precisions`
    kernel_coefficients: np.ndarray  # (n_centers, n_targets)
    linear_coefficients: np.ndarray  # (n_coordinates, n_targets)

    @property
    def precisions(self) -> np.ndarray:
        return np.exp(self.log_precisions + self.shared_log_precisions)


_RELATIVE_LEARNING_RATES = (1.0, 1.0, 1.0, 0.3, 0.1)  # in the order of `_Parameters`


def train_kernels(
    coordinates: np.ndarray,
    importances: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    n_centers: int,
    validation_row_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers and the precisions, both (n_centers, n_coordinates), with the lowest validation error.

    `coordinates` (n_rows, n_coordinates) are standardized, and `importances` (n_coordinates,) sum to 1. `residuals` is
    (n_rows, n_targets) and `weights` is (n_rows,). The first `validation_row_count` rows are not trained on.
    """
    generator = np.random.default_rng(0)
    coordinates = coordinates.astype(np.float32)
    residual_scale = np.sqrt(np.average((residuals**2).sum(axis=1), weights=weights))
    residuals = (residuals / (residual_scale or 1)).astype(np.float32)
    weights = weights.astype(np.float32)
    validation_slice = slice(validation_row_count)
    training_slice = slice(validation_row_count, None)
    parameters = _initialize_parameters(
        coordinates[training_slice],
        importances,
        residuals[training_slice],
        weights[training_slice],
        n_centers,
        generator,
    )
    first_moments = [np.zeros_like(parameter) for parameter in parameters]
    second_moments = [np.zeros_like(parameter) for parameter in parameters]
    step_count = int(
        np.clip(_MAX_EPOCHS * len(weights[training_slice]) // _BATCH_ROW_COUNT, _MIN_STEP_COUNT, _STEP_COUNT)
    )
    checkpoints = []
    for step in range(1, step_count + 1):
        batch = generator.integers(validation_row_count, len(weights), _BATCH_ROW_COUNT)
        gradients = _compute_gradients(parameters, coordinates[batch], residuals[batch], weights[batch])
        bias_correction = (1 - _SECOND_MOMENT_DECAY**step) ** 0.5 / (1 - _FIRST_MOMENT_DECAY**step)
        learning_rate = _LEARNING_RATE * min(1, 2 * (1 - (step - 1) / step_count)) * bias_correction
        updates = zip(parameters, gradients, first_moments, second_moments, _RELATIVE_LEARNING_RATES, strict=True)
        for parameter, gradient, first_moment, second_moment, relative_rate in updates:
            first_moment += (1 - _FIRST_MOMENT_DECAY) * (gradient - first_moment)
            second_moment += (1 - _SECOND_MOMENT_DECAY) * (gradient**2 + 1e-20 - second_moment)
            parameter -= learning_rate * relative_rate * first_moment / np.sqrt(second_moment)
        if step % _VALIDATION_INTERVAL == 0 or step == step_count:
            _, errors = _compute_errors(
                parameters, coordinates[validation_slice], residuals[validation_slice], weights[validation_slice]
            )
            loss = weights[validation_slice] @ (errors**2).sum(axis=1)
            checkpoints.append((loss, parameters.centers.copy(), parameters.precisions))
    _, centers, precisions = min(checkpoints, key=lambda checkpoint: checkpoint[0])
    return centers, precisions


def compute_kernels(coordinates: np.ndarray, centers: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """Return the (n_rows, n_centers) kernel values of `coordinates` (n_rows, n_coordinates)."""
    weighted_centers = precisions * centers
    exponents = np.hstack([coordinates**2, coordinates]) @ np.hstack([-precisions, 2 * weighted_centers]).T
    exponents -= (weighted_centers * centers).sum(axis=1)
    return np.exp(np.clip(exponents, _MIN_EXPONENT, 0, out=exponents), out=exponents)


def _initialize_parameters(
    coordinates: np.ndarray,
    importances: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    n_centers: int,
    generator: np.random.Generator,
) -> _Parameters:
    """Return parameters whose centers are rows, sampled in proportion to their weighted residuals."""
    n_coordinates = coordinates.shape[1]
    n_targets = residuals.shape[1]
    priorities = (weights * np.linalg.norm(residuals, axis=1)).astype(np.float64) + 1e-12
    center_rows = generator.choice(len(weights), n_centers, replace=False, p=priorities / priorities.sum())
    deviation = _INITIAL_LOG_PRECISION_SD
    log_precisions = generator.normal(-(deviation**2) / 2, deviation, (n_centers, n_coordinates))
    # For two independent standard normal points, the mean of exp(-p (a - b)^2) is 1 / sqrt(1 + 4 p).
    activations = (1 + 4 * np.outer(_TOTAL_PRECISIONS, importances)).prod(axis=1) ** -0.5
    total_precision = _TOTAL_PRECISIONS[np.abs(activations - _INITIAL_ACTIVATION).argmin()]
    return _Parameters(
        centers=coordinates[center_rows],
        log_precisions=log_precisions.astype(np.float32),
        shared_log_precisions=np.log(total_precision * importances).astype(np.float32),
        kernel_coefficients=np.zeros((n_centers, n_targets), np.float32),
        linear_coefficients=np.zeros((n_coordinates, n_targets), np.float32),
    )


def _compute_errors(
    parameters: _Parameters, coordinates: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel values and the (n_rows, n_targets) prediction errors, centered in place of an intercept."""
    kernels = compute_kernels(coordinates, parameters.centers, parameters.precisions)
    errors = kernels @ parameters.kernel_coefficients + coordinates @ parameters.linear_coefficients - residuals
    return kernels, errors - weights @ errors / weights.sum()


def _compute_gradients(
    parameters: _Parameters, coordinates: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> _Parameters:
    """Return the gradient of half the weighted mean squared error."""
    kernels, errors = _compute_errors(parameters, coordinates, residuals, weights)
    errors *= weights[:, None] / len(weights)
    exponent_gradients = errors @ parameters.kernel_coefficients.T
    exponent_gradients *= kernels
    sums = exponent_gradients.sum(axis=0)[:, None]
    coordinate_sums = exponent_gradients.T @ coordinates
    square_sums = exponent_gradients.T @ coordinates**2
    centers = parameters.centers
    precisions = parameters.precisions
    log_precision_gradients = -precisions * (square_sums - 2 * centers * coordinate_sums + centers**2 * sums)
    return _Parameters(
        centers=2 * precisions * (coordinate_sums - centers * sums),
        log_precisions=log_precision_gradients,
        shared_log_precisions=log_precision_gradients.sum(axis=0),
        kernel_coefficients=kernels.T @ errors,
        linear_coefficients=coordinates.T @ errors,
    )
