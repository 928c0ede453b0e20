"""Runs training on a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy from joblib import parallel_config

from fermsense.core.errors import RecipeError

CONNECT_TIMEOUT_S = 10
WORKER_TIMEOUT_S = 60


@contextmanager
def use_dask_cluster(scheduler_address: str) -> Iterator[None]:
    """Within the context, run fits on the workers of the scheduler. They need fermsense installed."""
    try:
        from distributed import Client
    except ImportError:
        raise RecipeError('Training on a cluster needs Dask: install fermsense with its "dask" extra.') from None
    try:
        client = Client(scheduler_address, timeout=CONNECT_TIMEOUT_S)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise RecipeError(f"Cannot connect to a Dask scheduler at {scheduler_address}: {error}") from None
    with client, parallel_config(backend="dask", wait_for_workers_timeout=WORKER_TIMEOUT_S):
        yield
