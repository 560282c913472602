"""What a data set is read for."""

import enum
from typing import NoReturn

from dsource.errors import DsourceError


class Mode(enum.StrEnum):
    """Plain strings work wherever a mode is asked for."""

    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise DsourceError(f"{value!r} is not a mode. Use 'train', 'eval' or 'infer'.")
