"""The store's tables. A change here needs a migration in migrations/versions."""

from sqlalchemy import Boolean, Column, Double, ForeignKey, Index, Integer, LargeBinary, MetaData, Table, Text
from sqlalchemy.types import BigInteger

REVISION = "0002"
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

# These two hold what trends need, so that reading a year of them unpacks no curve.
summaries = Table(
    "farm_summaries",
    metadata,
    Column("stage_id", BigInteger().with_variant(Integer, "sqlite"), ForeignKey("farm_stages.id"), primary_key=True),
    *(Column(name, Double) for name in ("step_seconds", "host_memory", "gpu_memory")),
    *(Column(name, Double) for name in ("gpu_seconds", "gpu_seconds_saved")),
    *(Column(name, Text) for name in ("finding_check", "finding_code", "finding", "cause_part", "cause")),
    *(Column(name, Text) for name in ("warning_code", "warning", "first_bad")),
    Column("flaky", Boolean, nullable=False),
    Column("packages_digest", Text),
    Column("trace_checksum", BigInteger),
)

series = Table(
    "farm_series",
    metadata,
    Column("stage_id", BigInteger, ForeignKey("farm_stages.id"), primary_key=True),
    # A name may be too long for PostgreSQL to index.
    Column("number", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("kind", Text),
    Column("points", Integer, nullable=False),
    Column("last_step", BigInteger, nullable=False),
    *(Column(name, Double, nullable=False) for name in ("first", "last", "min", "max", "mean", "tail")),
    sqlite_with_rowid=False,
)
