"""The store's tables. A change here needs a migration in migrations/versions."""

from sqlalchemy import Boolean, Column, Double, ForeignKey, Index, Integer, LargeBinary, MetaData, Table, Text
from sqlalchemy.types import BigInteger

REVISION = "0001"
metadata = MetaData()

runs = Table(
    "farm_runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("started", Double, nullable=False, index=True),
    Column("ended", Double),
    Column("status", Text, nullable=False),
    Column("git_commit", Text),
    Column("dirty", Boolean, nullable=False),
)

stages = Table(
    "farm_stages",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("run", Text, ForeignKey("farm_runs.id"), nullable=False, index=True),
    Column("suite", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("stage", Text, nullable=False),
    Column("baseline", Text, nullable=False),
    Column("identity", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("trusted", Boolean, nullable=False),
    Column("accepted", Double),
    Column("seconds", Double, nullable=False),
    Column("last_step", BigInteger),
    Column("final_loss", Double),
    Column("findings", Text, nullable=False),
    Column("packages", LargeBinary, nullable=False),
    Column("trace", LargeBinary, nullable=False),
    Index("farm_stages_by_baseline", "baseline", "trusted", "id"),
    Index("farm_stages_by_acceptance", "baseline", "accepted"),
    Index("farm_stages_by_name", "job", "stage", "suite", "id"),
)
