"""What every saved result shares."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any, Self

from dsource.files import write_text

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Document:
    """A subclass adds a `kind`. A field added after a release needs a default, so that older files still open."""

    schema: int = SCHEMA

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON."""
        write_text(path, self.to_json() + "\n")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        import pydantic

        return pydantic.TypeAdapter(cls).validate_python(fields)
