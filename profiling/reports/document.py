"""What every saved result shares."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from dsource.files import write_text

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Picture:
    """Examples as the source draws them, or why there are none."""

    caption: str
    png: str | None = field(default=None, repr=False)  # in base64


@dataclass(frozen=True, kw_only=True)
class Document:
    """A subclass adds a `kind`. A field added after a release needs a default, so that older files still open."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"allow_inf_nan": False}

    schema: int = SCHEMA
    pictures: tuple[Picture, ...] = ()

    def with_pictures(self, data: Any, *, batch_size: int | None = None) -> Self:
        """A copy with a few examples of `data` for the page. If they cannot be drawn, the page says why."""
        from dsource.profiling.pictures import draw_examples

        return dataclasses.replace(self, pictures=(draw_examples(data, getattr(self, "mode", "train"), batch_size),))

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        fields["pictures"] = fields.pop("pictures")  # last, so that the file stays readable
        return json.dumps(fields, indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One self-contained page."""
        from dsource.profiling.render.page import render_page

        return render_page(self)

    def _repr_html_(self) -> str:
        from dsource.profiling.render.page import render_fragment

        return render_fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON, or as a page if the name ends in .html."""
        write_text(path, self.to_html() if Path(path).suffix.lower() in (".html", ".htm") else self.to_json() + "\n")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        import pydantic

        return pydantic.TypeAdapter(cls).validate_python(fields)
