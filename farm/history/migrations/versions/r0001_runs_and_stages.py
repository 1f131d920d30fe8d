"""Runs and their stages."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "farm_runs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("suite", sa.Text, nullable=False),
        sa.Column("started", sa.Double, nullable=False, index=True),
        sa.Column("ended", sa.Double),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("git_commit", sa.Text),
        sa.Column("dirty", sa.Boolean, nullable=False),
    )
    texts = ("suite", "job", "stage", "baseline", "identity", "status", "findings")
    op.create_table(
        "farm_stages",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run", sa.Text, sa.ForeignKey("farm_runs.id"), nullable=False, index=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("trusted", sa.Boolean, nullable=False),
        sa.Column("accepted", sa.Double),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("last_step", sa.BigInteger),
        sa.Column("final_loss", sa.Double),
        sa.Column("packages", sa.LargeBinary, nullable=False),
        sa.Column("trace", sa.LargeBinary, nullable=False),
    )
    op.create_index("farm_stages_by_baseline", "farm_stages", ["baseline", "trusted", "id"])
    op.create_index("farm_stages_by_acceptance", "farm_stages", ["baseline", "accepted"])
    op.create_index("farm_stages_by_name", "farm_stages", ["job", "stage", "suite", "id"])
