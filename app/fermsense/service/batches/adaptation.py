"""Learning from recent batches: selects them at a batch's first reading, and fits each model version's correction.

The correction is stored with the batch, so that later changes to the recent batches do not change its estimates.
"""

import asyncio
import io
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from fermsense.core.replies import PredictionResponse
from fermsense.methods.ensemble.adaptation import MAX_RECENT_BATCHES, BatchResiduals, ResidualCorrection
from fermsense.model.inference.recent_batches import compute_batch_residuals, fit_recent_correction
from fermsense.model.model import Model
from fermsense.service.model_input import ModelInput, ModelInputMapper, load_model_input
from fermsense.storage import Snapshot, Store
from fermsense.storage.corrections import get_correction, list_batches_by_id, list_ended_batches
from fermsense.storage.records import BatchRecord, RecentBatches, StoredCorrection

MAX_CACHED_RESIDUALS = 32 * MAX_RECENT_BATCHES


class CorrectionRequest(NamedTuple):
    """A correction that a batch needs and that is not stored yet."""

    model_name: str
    batch_ids: tuple[int, ...] | None
    """The recent batches, oldest first, or None if they have not been selected yet."""


class FittedCorrection(NamedTuple):
    """The batches that one model version learned from, oldest first, and its encoded correction, if it has one."""

    batches: list[BatchRecord]
    arrays: bytes | None


class CorrectionFitter:
    """Fits corrections in threads. A batch's residuals are computed once for each revision and model version."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Tasks, so that concurrent requests share one computation and a request timeout does not discard it.
        self._residual_tasks: OrderedDict[tuple[int, int, str], asyncio.Task[BatchResiduals | None]] = OrderedDict()

    async def fit_correction(self, request: CorrectionRequest, model: Model) -> FittedCorrection:
        """Return the correction from the last `MAX_RECENT_BATCHES` usable batches of those that `request` allows."""
        if request.batch_ids is None:
            candidates = await self._store.read(list_ended_batches, request.model_name, model.targets)
        else:
            candidates = await self._store.read(list_batches_by_id, request.batch_ids[::-1])
        batches: list[BatchRecord] = []
        residuals: list[BatchResiduals] = []
        for batch in candidates:
            if _is_usable(batch, model) and (batch_residuals := await self._get_residuals(batch, model)):
                batches.insert(0, batch)
                residuals.insert(0, batch_residuals)
                if len(batches) == MAX_RECENT_BATCHES:
                    break
        correction = await asyncio.to_thread(fit_recent_correction, model, residuals)
        return FittedCorrection(batches, encode_correction(correction)) if correction else FittedCorrection([], None)

    async def _get_residuals(self, batch: BatchRecord, model: Model) -> BatchResiduals | None:
        key = batch.id, batch.revision, model.version
        task = self._residual_tasks.pop(key, None)
        if task is None or (task.done() and task.exception()):
            task = asyncio.create_task(self._compute_residuals(batch.id, model))
        self._residual_tasks[key] = task
        if len(self._residual_tasks) > MAX_CACHED_RESIDUALS:
            self._residual_tasks.popitem(last=False)
        return await asyncio.shield(task)

    async def _compute_residuals(self, batch_id: int, model: Model) -> BatchResiduals | None:
        def read_input(snapshot: Snapshot) -> ModelInput | None:
            batches = list_batches_by_id(snapshot, [batch_id])
            return load_model_input(snapshot, batches[0], model) if batches else None

        if not (model_input := await self._store.read(read_input)):
            return None
        arrays = model_input.time_h, model_input.readings, model_input.results, model_input.confirmed
        return await asyncio.to_thread(compute_batch_residuals, model, *arrays)


def list_correction_requests(
    old_batch: BatchRecord, batch: BatchRecord, active_models: Mapping[str, Model]
) -> list[CorrectionRequest]:
    """Return the corrections that must be fitted before the update from `old_batch` to `batch` is estimated."""
    requests = []
    for name in batch.config.models:
        model = active_models.get(name)
        if batch.time_h is None or not (model and model.adapts):
            continue
        if recent := batch.recent_batches.get(name):
            if model.version not in recent.names_by_version:
                requests.append(CorrectionRequest(name, recent.batch_ids))
        elif old_batch.time_h is None or name not in old_batch.config.targets:  # The model's first reading.
            requests.append(CorrectionRequest(name, None))
    return requests


def record_corrections(
    batch: BatchRecord, fitted: Mapping[CorrectionRequest, FittedCorrection], active_models: Mapping[str, Model]
) -> tuple[BatchRecord, list[StoredCorrection]]:
    """Return `batch` with the recent batches of `fitted` recorded, and the corrections to store with it."""
    new_corrections = []
    for (name, _), (used_batches, arrays) in fitted.items():
        version = active_models[name].version
        recent = batch.recent_batches.get(name) or RecentBatches(tuple(used.id for used in used_batches), {})
        names_by_version = recent.names_by_version | {version: tuple(used.name for used in used_batches)}
        recent = replace(recent, names_by_version=names_by_version)
        batch = replace(batch, recent_batches=batch.recent_batches | {name: recent})
        if arrays:
            new_corrections.append(StoredCorrection(name, version, arrays))
    return batch, new_corrections


def load_corrections(snapshot: Snapshot, batch: BatchRecord, active_models: Mapping[str, Model]) -> dict[str, bytes]:
    """Return the stored corrections of `batch` for the active versions, encoded, by model name."""
    return {
        name: get_correction(snapshot, batch, name, model.version)
        for name, model in active_models.items()
        if batch.get_recent_batch_names(name, model.version)
    }


def get_recent_names_by_model(
    batch: BatchRecord, predictions: Sequence[PredictionResponse]
) -> dict[str, tuple[str, ...]]:
    """Return the names of the batches that each of the latest `predictions` learned from, oldest first."""
    return {
        prediction["model"]: batch.get_recent_batch_names(prediction["model"], prediction["version"])
        for prediction in predictions
    }


def encode_correction(correction: ResidualCorrection) -> bytes:
    """Return the fields of `correction` as consecutive arrays in NumPy's .npy format."""
    buffer = io.BytesIO()
    for field in fields(correction):
        np.save(buffer, getattr(correction, field.name), allow_pickle=False)
    return buffer.getvalue()


def decode_correction(arrays: bytes) -> ResidualCorrection:
    buffer = io.BytesIO(arrays)
    return ResidualCorrection(*(np.load(buffer, allow_pickle=False) for _ in fields(ResidualCorrection)))


def _is_usable(batch: BatchRecord, model: Model) -> bool:
    is_excluded = batch.failed or batch.name in model.recipe.exclude_batches
    return not (is_excluded or ModelInputMapper(batch.config, model).find_unit_mismatch())
