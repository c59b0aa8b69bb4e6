"""The largest inputs that jbirl takes."""

from jbirl.core.errors import InputError

MAX_STATES = 4_000_000
MAX_TASKS = 500_000
MAX_PAIRS = 50_000_000
MAX_TRANSITIONS = 50_000_000
MAX_DECISIONS = 20_000_000
MAX_COUNTED_DECISIONS = 10**15
MAX_SUBJECT_TERMS = 50_000_000
MAX_AGENT_CELLS = 20_000_000
MAX_TYPES, MAX_LEVELS, MAX_TIMES, MAX_SHIFTS = 20, 200, 1_000, 20_000
MAX_REGIME_CELLS = 20_000_000
MAX_DISCOUNT = 0.999999
# A compressed file may always unpack to the first size, and up to the last if it grows by no more than the factor.
UNPACKED_BYTES, MAX_UNPACKING, MAX_UNPACKED_BYTES = 250_000_000, 200, 4_000_000_000
MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS = 500_000_000, 30_000_000
MAX_PARQUET_CELLS = 500_000_000


def require_within(count: int, limit: int, what: str, source: str) -> None:
    if count > limit:
        raise InputError(f"{source}: {count:,} {what} are more than the limit of {limit:,}")
