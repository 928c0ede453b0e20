"""Alembic's entry point. The service passes its own connection, inside the transaction that holds the upgrade lock."""

from alembic import context

from fermsense.storage.schema import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    render_as_batch=True,
)
context.run_migrations()
