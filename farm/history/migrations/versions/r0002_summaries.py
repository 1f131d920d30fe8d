"""Summaries of stages and of their series. Old stages get theirs afterwards, in batches; see backfill.py."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
_GRANTS = """
    SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_class, aclexplode(relacl) WHERE oid = 'farm_stages'::regclass
"""


def upgrade() -> None:
    numbers = ("step_seconds", "host_memory", "gpu_memory", "gpu_seconds", "gpu_seconds_saved")
    texts = ("finding_check", "finding_code", "finding", "cause_part", "cause", "warning_code", "warning", "first_bad")
    row_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "farm_summaries",
        sa.Column("stage_id", row_id, sa.ForeignKey("farm_stages.id"), primary_key=True),
        *(sa.Column(name, sa.Double) for name in numbers),
        *(sa.Column(name, sa.Text) for name in texts),
        sa.Column("flaky", sa.Boolean, nullable=False),
        sa.Column("packages_digest", sa.Text),
        sa.Column("trace_checksum", sa.BigInteger),
    )
    op.create_table(
        "farm_series",
        sa.Column("stage_id", sa.BigInteger, sa.ForeignKey("farm_stages.id"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("kind", sa.Text),
        sa.Column("points", sa.Integer, nullable=False),
        sa.Column("last_step", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("first", "last", "min", "max", "mean", "tail")),
        sqlite_with_rowid=False,
    )
    if (connection := op.get_bind()).dialect.name == "postgresql":
        # Otherwise every other role that shares the history would be locked out of it.
        for right, role in connection.execute(sa.text(_GRANTS)).all():
            grant = f"GRANT {right} ON farm_summaries, farm_series TO {role}"
            connection.exec_driver_sql(grant, execution_options={"no_parameters": True})
