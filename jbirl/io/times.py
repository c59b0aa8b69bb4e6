"""Steps that are dates or times, as seconds that put an episode's rows in order."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jbirl.core.errors import Origin

DAY = 86_400
# Without the date or am and pm, a step back of this much may be one forward, past midnight or noon.
WRAP = 11 * 3_600

_CLOCK = re.compile(
    r"(?:(\d+) days?,? )?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?", re.IGNORECASE
)
_YEAR_FIRST = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?(?!\d)")
_DATED = re.compile(r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})(?:,?[ T]+(.+))?")


def is_time(text: str) -> bool:
    text = text.strip()
    return bool(_CLOCK.fullmatch(text) or _YEAR_FIRST.match(text) or _DATED.fullmatch(text))


def as_text(seconds: float) -> str:
    moment = pd.Timestamp(round(seconds * 1e6), unit="us")
    return str(moment.time() if 0 <= seconds < DAY else moment)


class Times:
    """One column, read block by block. Dates such as 01/02/2024 are read both ways until all have been seen."""

    def __init__(self, n_rows: int) -> None:
        self.readings = np.full((2, n_rows), np.nan)
        """With the day before the month, and after it."""
        self.forms: dict[str, str] = {}
        """Each way of writing a time, and an example."""

    def add(self, texts: Sequence[str], codes: Int[np.ndarray, " block"], rows: slice) -> list[int]:
        """Gives the codes of the texts that are no times."""
        written, seconds = pd.Series(list(map(str.strip, texts)), dtype=object), np.full((2, len(texts) + 1), np.nan)
        is_iso = written.str.match(_YEAR_FIRST).to_numpy(bool)
        iso = written[is_iso].str.replace(r"(?<=:\d\d),", ".", regex=True).str.replace(r" UTC$", "Z", regex=True)
        seconds[:, :-1][:, is_iso] = seconds_of(pd.to_datetime(iso, format="ISO8601", utc=True, errors="coerce"))
        self._note("with a date", written[is_iso])
        rest = np.flatnonzero(np.isnan(seconds[0, :-1]))
        parts = written.iloc[rest].str.extract(f"^{_DATED.pattern}$")
        is_dated = parts[0].notna().to_numpy()
        self._note("with a date", written.iloc[rest[is_dated]])
        first, middle, last = (parts[at][is_dated].astype(int) for at in (0, 2, 3))
        clock, has_year = _clock(parts[4][is_dated].fillna("0:00"))[0], first > 99
        year = first.where(has_year, last.where(last > 99, last + 2000))
        for reading, (day, month) in enumerate(((first, middle), (middle, first))) if is_dated.any() else ():
            days = {"year": year, "month": month.mask(has_year, middle), "day": day.mask(has_year, last)}
            seconds[reading, rest[is_dated]] = seconds_of(pd.to_datetime(pd.DataFrame(days), errors="coerce")) + clock
        undated = written.iloc[rest[~is_dated]]
        clock, has_seconds = _clock(undated)
        seconds[:, rest[~is_dated]] = clock
        self._note("in three parts", undated[has_seconds])
        self._note("in two parts", undated[~has_seconds & ~np.isnan(clock)])
        self.readings[:, rows] = seconds[:, codes]
        return np.flatnonzero(np.isnan(seconds[:, :-1]).all(axis=0)).tolist()

    def add_typed(self, moments: pd.Series, rows: slice) -> None:
        self.readings[:, rows] = seconds_of(moments)
        self._note("with a date", moments.dropna().iloc[:1].astype(str))

    def _note(self, form: str, examples: pd.Series) -> None:
        if len(examples):
            self.forms.setdefault(form, examples.iloc[0])

    def seconds(self, episode: Int[np.ndarray, " rows"], origin: Origin) -> Float[np.ndarray, " rows"]:
        """Refuses times whose order within an episode rests on a guess."""
        readings, advice = self.readings[:, : len(episode)], "write them as 2024-01-31 14:30:00, or number the steps"
        if len(self.forms) > 1:
            raise origin.error(f"the steps {' and '.join(map(repr, self.forms.values()))} differ in form; {advice}")
        is_known = ~np.isnan(readings).all(axis=0)
        whole = [reading for reading in readings if not np.isnan(reading[is_known]).any()]
        orders = (
            [np.lexsort((reading, episode)) for reading in whole]
            if (readings[0] != readings[1])[is_known].any()
            else []
        )
        if not whole or (len(orders) > 1 and (orders[0] != orders[1]).any()):
            raise origin.error(f"the steps' dates do not show whether the day or the month comes first; {advice}")
        if "with a date" not in self.forms:
            rows = np.flatnonzero(is_known)[np.argsort(episode[is_known], kind="stable")]
            wraps = (np.diff(whole[0][rows]) < -WRAP) & (np.diff(episode[rows]) == 0)
            if wraps.any():
                cause = f"the step's time goes back by hours, so it may have passed midnight or noon; {advice}"
                raise origin.error(cause, rows[1:][wraps].min())
        return whole[0]


def seconds_of(moments: pd.Series) -> Float[np.ndarray, " moments"]:
    """Of typed dates, from 1970, or of typed durations."""
    if moments.dtype.kind == "M":
        moments = pd.to_datetime(moments, utc=True).dt.tz_localize(None) - np.datetime64(0, "s")
    return moments.dt.total_seconds().to_numpy(float, na_value=np.nan)


def _clock(texts: pd.Series) -> tuple[Float[np.ndarray, " texts"], np.ndarray]:
    """NaN for a text that is no time of day and no duration; and which have three parts."""
    parts = texts.astype(object).str.extract(f"^{_CLOCK.pattern}$", flags=re.IGNORECASE).astype(object)
    days, hours, minutes, seconds = (parts[at].replace(",", ".", regex=True).to_numpy(float) for at in range(4))
    hours = np.where(parts[4].isna(), hours, hours % 12 + 12 * parts[4].isin(["p", "P"]))
    return np.nan_to_num(days) * DAY + hours * 3_600 + minutes * 60 + np.nan_to_num(seconds), ~np.isnan(seconds)
