"""Alembic's entry point. The store passes in a connection that is already inside a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="farm_version")
context.run_migrations()
