"""One replica of the service, without HTTP."""

from contextlib import asynccontextmanager

from fermsense.service.batches.export import load_batch_table
from fermsense.service.batches.manager import BatchManager
from fermsense.service.registry import ModelRegistry
from fermsense.service.schemas import LabSample, Sample
from fermsense.storage import Snapshot, Store
from tests.support.simulated_process import parse_csv


class Replica(BatchManager):
    """A `BatchManager` that takes samples as JSON-like dictionaries, by default for batch `B`."""

    async def post_samples(self, *samples, batch="B", model=None, confirm_time=False):
        return await self.add_readings(batch, [Sample(**sample) for sample in samples], model, confirm_time)

    async def post_lab_results(self, *lab_samples, batch="B", is_correction=False):
        return await self.add_lab_results(batch, [LabSample(**sample) for sample in lab_samples], is_correction)

    async def get_latest_predictions(self, batch="B"):
        [(_, predictions)] = await self.store.read(Snapshot.list_batches, name=batch)
        return predictions

    async def export_table(self, batch="B"):
        """Return the batch's CSV export as a data frame."""
        table = await self.store.read(load_batch_table, batch, self.registry.active_models)
        return parse_csv("".join(table.iter_csv()))

    async def run_query(self, query, *arguments, batch="B"):
        """Return `query(snapshot, batch_record, *arguments)`."""
        return await self.store.read(lambda snapshot: query(snapshot, snapshot.get_batch(batch), *arguments))


@asynccontextmanager
async def open_replica(database_url, models_directory):
    """Yield a `Replica` with its models loaded, and close its database on exit."""
    store = Store(str(database_url))
    await store.open()
    registry = ModelRegistry(models_directory, store)
    await registry.reload_models()
    try:
        yield Replica(store, registry)
    finally:
        await store.close()
