"""The settings that decide what a value in the data means."""

from dataclasses import dataclass, replace

from orchestrator.data.dialect import Dialect
from orchestrator.job.data import Text
from orchestrator.job.schema import Job

NEWEST_VERSION: int = Job.model_fields["behavior_version"].default


@dataclass(frozen=True)
class ValueRules:
    #: The job's `behavior_version`.
    version: int = NEWEST_VERSION
    #: The markers of `data.text.missing`.
    missing: tuple[str, ...] = ()
    #: The decimal mark of numbers that are given as text, or None if it is not known.
    decimal: str | None = None
    #: How the text file that the values come from is written, or None if they come from elsewhere.
    dialect: Dialect | None = None

    @staticmethod
    def of(text: Text, version: int = NEWEST_VERSION) -> "ValueRules":
        return ValueRules(version, text.missing, text.decimal)

    def for_file(self, dialect: Dialect | None) -> "ValueRules":
        """Returns the rules for one file. A text file may show a decimal mark that the job does not state."""
        if dialect is None:
            return self
        return replace(self, decimal=dialect.decimal, dialect=dialect)


def key_rules(job: Job, table: str) -> ValueRules:
    """Returns the rules for the keys of a table. With `ids: index` a key is a row number, and so is never missing."""
    rules = ValueRules.of(job.data.text, job.behavior_version)
    if job.tables[table].ids == "index":
        return replace(rules, missing=())
    return rules
