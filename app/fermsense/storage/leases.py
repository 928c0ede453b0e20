"""Database leases, which assign an exclusive job, such as polling a fermenter, to one worker or replica."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from fermsense.storage.schema import leases
from fermsense.storage.snapshot import Snapshot
from fermsense.storage.store import Store


@dataclass(frozen=True, slots=True)
class Lease:
    name: str
    holder: str
    remaining_s: float  # Negative once the lease has expired.
    note: str  # The holder's status, readable by every replica.


class LeaseManager:
    """The leases of one holder. Expiry uses the database clock, so clock skew between replicas has no effect."""

    def __init__(self, store: Store) -> None:
        self.holder = uuid.uuid4().hex
        self._store = store

    async def acquire_leases(self, notes: Mapping[str, str], duration_s: float) -> set[str]:
        """Acquire or renew a lease for each key of `notes`, and return the names of those that this holder has.

        Each lease lasts at least `duration_s` from the time of the call.
        """
        if not notes:
            return set()
        return await self._store.write(lambda: self._upsert_leases(notes, duration_s))

    async def release_leases(self) -> None:
        """Delete this holder's leases, so that another holder can acquire them before they expire."""
        await self._store.write(self._delete_leases)

    async def list_leases(self) -> list[Lease]:
        """Return the leases of all holders, including expired ones, sorted by name."""
        return await self._store.read(self._select_leases)

    def _upsert_leases(self, notes: Mapping[str, str], duration_s: float) -> set[str]:
        with self._store.database.begin_transaction(for_write=True) as connection:
            now = self._get_database_time(connection)
            ownership = {"holder": self.holder, "expires_at": now + duration_s}
            is_held = leases.c.holder == self.holder
            insert = self._store.database.build_insert(leases)
            upsert = insert.on_conflict_do_update(
                index_elements=["name"],
                set_=ownership | {"note": insert.excluded.note},
                where=is_held | (leases.c.expires_at < now),
            )
            connection.execute(upsert, [ownership | {"name": name, "note": notes[name]} for name in sorted(notes)])
            return notes.keys() & connection.scalars(sa.select(leases.c.name).where(is_held))

    def _delete_leases(self) -> None:
        with self._store.database.begin_transaction(for_write=True) as connection:
            connection.execute(leases.delete().where(leases.c.holder == self.holder))

    def _select_leases(self, snapshot: Snapshot) -> list[Lease]:
        now = self._get_database_time(snapshot.connection)
        rows = snapshot.connection.execute(leases.select().order_by(leases.c.name))
        return [Lease(row.name, row.holder, row.expires_at - now, row.note) for row in rows]

    def _get_database_time(self, connection: sa.Connection) -> float:
        """Return the database's clock in Unix seconds."""
        if self._store.database.is_sqlite:
            return time.time()
        return float(connection.execute(sa.select(sa.extract("epoch", sa.func.clock_timestamp()))).scalar_one())
