"""What the records of all commands share."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

import pydantic

from dsource.cells import readable_name

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault in the data."""

    code: str
    message: str  # the evidence, in numbers
    fix: str
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line


@dataclass(frozen=True, kw_only=True)
class Picture:
    """Examples as the source draws them, or why there are none."""

    caption: str
    png: str | None = field(default=None, repr=False)  # in base64


@dataclass(frozen=True, kw_only=True)
class Record:
    """A subclass adds a `kind`. A field added after a release needs a default, so that older files still open."""

    __pydantic_config__: ClassVar[pydantic.ConfigDict] = {"allow_inf_nan": False}

    schema: int = SCHEMA
    pictures: tuple[Picture, ...] = ()

    def to_json(self) -> str:
        fields = dataclasses.asdict(self, dict_factory=_with_cells_named)
        fields["pictures"] = fields.pop("pictures")  # last, so that the file stays readable
        return json.dumps(fields, indent=2, allow_nan=False)

    @classmethod
    def from_dict(cls, fields: Mapping[str, object]) -> Self:
        return pydantic.TypeAdapter(cls).validate_python(fields)


def _with_cells_named(items: list[tuple[str, object]]) -> dict[str, object]:
    """Return the fields with a kernel's cell named by its number, since its file name means nothing elsewhere."""
    fields = dict(items)
    file = fields.get("file")
    if isinstance(file, str):
        fields["file"] = readable_name(file)
    return fields
