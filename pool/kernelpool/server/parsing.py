"""Arguments that FastAPI does not read for us, refused in one line if they do not fit."""

from __future__ import annotations

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..text import one_line

M = TypeVar("M", bound=BaseModel)


def parse(model: type[M], given: object) -> M:
    """Bytes are read as JSON, whatever their Content-Type said."""
    try:
        if isinstance(given, bytes):
            return model.model_validate_json(given or b"{}")
        return model.model_validate(given)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {fault['msg']}"
            for fault in error.errors()[:5]
        )
        raise ValueError(one_line("; ".join(faults), 600)) from None
