"""Summaries of stages and of their series. Old stages get theirs afterwards, in batches; see backfill.py."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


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
