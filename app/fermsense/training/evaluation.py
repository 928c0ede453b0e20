"""Compares methods with each other and with the baselines, by cross-validation over batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
lazy import pandas as pd

from fermsense.core.arrays import FloatArray
from fermsense.core.errors import TableError
from fermsense.features.batches import TrainingBatch
from fermsense.model.model import Model
from fermsense.model.recipe import MethodName, Recipe
from fermsense.model.summary import ErrorMetrics, EstimationMode, format_baseline_comparison
from fermsense.training.baselines import fit_pls, get_last_available, predict_average_batch
from fermsense.training.dataset.dataset import build_dataset
from fermsense.training.dataset.examples import LabelledBatch, label_batch
from fermsense.training.dataset.folds import assign_folds
from fermsense.training.pipeline import ProgressCallback, train_model

AVERAGE_BATCH, PLS, NO_CHANGE = "average batch", "PLS", "no change"
MIN_EVALUATION_BATCHES = 3

type ErrorsByMethod = dict[str, dict[EstimationMode, ErrorMetrics]]


class EvaluationResult(BaseModel):
    """The cross-validated errors. The field names are the keys of `fermsense evaluate --json`."""

    batches: int
    horizon_h: float | None
    lab_delay_h: float
    units: dict[str, str]
    errors: dict[str, ErrorsByMethod]
    """By target, method and mode."""
    verdicts: dict[str, str]
    """By target, a sentence that compares the best method with the average batch."""


class _BatchPrediction(NamedTuple):
    """One method's prediction of one target in one test batch."""

    target: str
    method: str
    mode: EstimationMode
    values: FloatArray
    """[(label, value), rows] for a baseline, and [(label, value, low, high), rows] for a model."""


def evaluate_methods(
    table: pd.DataFrame, recipe: Recipe, methods: Sequence[MethodName] = (), progress: ProgressCallback | None = None
) -> EvaluationResult:
    """Return the errors of `methods` (default: the recipe's) and of the baselines on the batches in `table`.

    Each fold's model is both trained and calibrated without its test batches.
    """
    dataset = build_dataset(table, recipe)
    methods = list(dict.fromkeys(methods)) or [recipe.method]
    _validate_batch_counts(dataset.batches, recipe.targets)
    folds = assign_folds(dataset)
    predictions: list[_BatchPrediction] = []
    for fold_index, fold in enumerate(folds):
        training_batches = [batch for index, batch in enumerate(dataset.batches) if index not in fold]
        test_batches = [label_batch(dataset.batches[index], recipe.horizon_h) for index in fold]
        predictions += _predict_with_baselines(training_batches, test_batches, recipe)
        for method_index, method in enumerate(methods):
            method_recipe = recipe.model_copy(update={"method": method, "feed": None})
            model = train_model(replace(dataset, batches=training_batches), method_recipe)
            predictions += _predict_with_model(model, training_batches, test_batches, method_recipe)
            if progress:
                progress(fold_index * len(methods) + method_index + 1, len(folds) * len(methods))

    errors = _compute_errors(predictions, recipe.targets, methods)
    verdicts = {}
    for target, by_method in errors.items():
        best_rmse = min(by_method[method]["sensors"].rmse for method in methods)
        verdicts[target] = format_baseline_comparison(target, best_rmse, by_method[AVERAGE_BATCH]["sensors"].rmse)
    return EvaluationResult(
        batches=len(dataset.batches),
        horizon_h=recipe.horizon_h,
        lab_delay_h=recipe.lab_delay_h,
        units=dataset.units,
        errors=errors,
        verdicts=verdicts,
    )


def _validate_batch_counts(batches: list[TrainingBatch], targets: list[str]) -> None:
    batch_counts = np.count_nonzero([~np.isnan(batch.results).all(axis=0) for batch in batches], axis=0)
    for target, batch_count in zip(targets, batch_counts, strict=True):
        if batch_count < MIN_EVALUATION_BATCHES:
            raise TableError(
                f"Target {target!r} has lab results in {batch_count} batches,"
                f" and evaluation needs at least {MIN_EVALUATION_BATCHES}."
            )


def _predict_with_model(
    model: Model, training_batches: list[TrainingBatch], test_batches: list[LabelledBatch], recipe: Recipe
) -> Iterator[_BatchPrediction]:
    """Yield the predictions of `model`, without and with lab feedback."""
    for batch, labels in test_batches:
        results_by_mode: dict[EstimationMode, FloatArray | None] = {"sensors": None, "labs": batch.results}
        for mode, results in results_by_mode.items():
            estimator = model.create_batch_estimator()
            estimates = estimator.estimate_rows(batch.time_h, batch.readings, results, recipe.lab_delay_h)
            intervals = np.stack([estimates.value, estimates.low, estimates.high])
            for target_index, target in enumerate(recipe.targets):
                # A missing estimate is scored as the average batch, so that withholding one never lowers the error.
                average = predict_average_batch(training_batches, target_index, batch.time_h + (recipe.horizon_h or 0))
                is_missing = np.isnan(estimates.value[:, target_index])
                scored = np.where(is_missing, average, intervals[..., target_index])
                yield _BatchPrediction(target, recipe.method, mode, np.vstack([labels[:, target_index], scored]))


def _predict_with_baselines(
    training_batches: list[TrainingBatch], test_batches: list[LabelledBatch], recipe: Recipe
) -> Iterator[_BatchPrediction]:
    """Yield the predictions of the baselines. Lab feedback is the usual bias update: it adds the last residual."""
    horizon_h = recipe.horizon_h or 0.0
    labelled = [label_batch(batch, recipe.horizon_h) for batch in training_batches]
    for target_index, target in enumerate(recipe.targets):
        predict_pls = fit_pls([batch for batch, _ in labelled], [labels[:, target_index] for _, labels in labelled])
        for batch, all_labels in test_batches:
            time_h, labels, results = batch.time_h, all_labels[:, target_index], batch.results[:, target_index]
            values_by_method = {
                AVERAGE_BATCH: predict_average_batch(training_batches, target_index, time_h + horizon_h),
                PLS: predict_pls(time_h, batch.readings),
            }
            for method, values in values_by_method.items():
                # The residual of a forecast is that of the prediction made one horizon before the result.
                aligned_values = np.interp(time_h - horizon_h, time_h, values) if horizon_h else values
                bias = np.nan_to_num(get_last_available(time_h, results - aligned_values, recipe.lab_delay_h))
                yield _BatchPrediction(target, method, "sensors", np.stack([labels, values]))
                yield _BatchPrediction(target, method, "labs", np.stack([labels, values + bias]))

            last_results = get_last_available(time_h, results, recipe.lab_delay_h)
            average = predict_average_batch(training_batches, target_index, time_h)
            values = np.where(np.isnan(last_results), average, last_results)
            yield _BatchPrediction(target, NO_CHANGE, "labs", np.stack([labels, values]))


def _compute_errors(
    predictions: list[_BatchPrediction], targets: list[str], methods: Sequence[MethodName]
) -> dict[str, ErrorsByMethod]:
    """Return the errors over all test batches, by target, method and mode. `methods` precede the baselines."""
    groups: dict[tuple[str, str, EstimationMode], list[FloatArray]] = defaultdict(list)
    for prediction in predictions:
        groups[prediction.target, prediction.method, prediction.mode].append(prediction.values)
    errors: dict[str, ErrorsByMethod] = {target: {method: {} for method in methods} for target in targets}
    for (target, method, mode), batch_values in groups.items():
        values = np.concatenate(batch_values, axis=1)
        has_label = ~np.isnan(values[0])
        errors[target].setdefault(method, {})[mode] = ErrorMetrics.from_predictions(*values[:, has_label])
    return errors
