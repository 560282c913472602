"""Which rows of a table belong to one person, and so make one unit of privacy."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc

from dsource import DsourceError
from dsource.models.privacy.column_encoder import Cells
from dsource.models.privacy.sampling import numbered_groups
from dsource.sources import names, values
from dsource.sources.tables.roles import is_named_as_id

# The values of --privacy-unit that choose single rows, unless a column has that name.
EACH_ROW = ("row", "example")
_PERSON = re.compile(
    "(person|people|patient|subject|participant|respondent|individual|user|member|customer|cust|client|student|pupil|"
    "employee|worker|author|reviewer|speaker|donor|driver|player|guest|visitor|buyer|borrower|account|household|"
    "family|full|last|sur)(id|no|nr|nbr|num|number|key|code|name|hash)?|name|e?mail(address)?|phone(number)?|ssn|mrn|pid"
)
# Any other id may be a person's.
_THING = re.compile(
    ".*(product|item|movie|film|book|song|article|store|shop|branch|site|category|class|type|status|source|country|"
    "region|state|city|location|department|campaign|channel|brand|model|plan|disposition)id"
)
_INDEX = re.compile(r"|unnamed0|index|idx|indexlevel\d+|row(number|no)?")
# A column `customer` of fewer values says what kind of customer it is.
_FEWEST_PEOPLE = 20


def is_id(key: str) -> bool:
    """Return whether a column's name alone shows that it tells rows or people apart, and is no feature."""
    plain = names.plain(key)
    return bool(_INDEX.fullmatch(plain)) or (is_named_as_id(key) and not _THING.fullmatch(plain))


def groups_of(cells: Mapping[str, Cells], unit: str | None) -> np.ndarray | None:
    """Return a number for each row's value in the column `unit`, or None if each row is its own unit."""
    if unit is None:
        _refuse_repeated_people(cells)
        return None
    if unit not in cells:
        if unit in EACH_ROW:
            return None
        raise DsourceError(f"--privacy-unit takes row, or one of the columns: {names.listed(list(cells), 30)}.")
    ids = _ids(cells[unit])
    if ids.null_count:
        raise DsourceError(
            f"{ids.null_count:,} rows have no {unit}, so they could be anyone's. Fill it in or drop them."
        )
    return numbered_groups(ids.to_pylist(), len(ids))


def _refuse_repeated_people(cells: Mapping[str, Cells]) -> None:
    for key, column in cells.items():
        is_named_so = is_named_as_id(key) and is_id(key)
        if not is_named_so and not _PERSON.fullmatch(names.plain(key)):
            continue
        ids = _ids(column).drop_null()
        people = len(ids.unique())
        if people < len(ids) and (is_named_so or people >= _FEWEST_PEOPLE):
            raise DsourceError(
                f"The column {key} looks like a person's id, and has {people:,} values in {len(ids):,} rows. An "
                f"epsilon for one row says little about a person with several. Give --privacy-unit {key!r} to protect "
                "each person, or --privacy-unit row to protect single rows."
            )


def _ids(column: Cells) -> Cells:
    texts = pc.utf8_trim_whitespace(values.as_text(column))
    return pc.if_else(pc.equal(texts, ""), None, texts)
