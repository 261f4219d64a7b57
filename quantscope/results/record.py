"""What all saved records have in common."""

from typing import TYPE_CHECKING, Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict

from quantscope.core import InputError
from quantscope.results.tables import dataframe, flattened, record_html

if TYPE_CHECKING:
    from pandas import DataFrame


class Record(BaseModel):
    """An immutable part of a saved file. In a notebook it shows itself as tables."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def to_dataframe(self, table: str | None = None) -> "DataFrame":
        """The list of records in the field `table`, one a row: by default `layers`, or else the first such list."""
        tables = [name for name, field in type(self).model_fields.items() if _lists_records(field.annotation)]
        name = table or ("layers" if "layers" in tables else next(iter(tables), None))
        if name not in tables:
            raise InputError(f"A {type(self).__name__} has no table {name!r}. It has: {', '.join(tables) or 'none'}.")
        return dataframe(flattened(one.model_dump()) for one in getattr(self, name))

    def _repr_html_(self) -> str:
        return record_html(type(self).__name__, self.model_dump(mode="json"))


def _lists_records(annotation: Any) -> bool:
    return get_origin(annotation) is list and hasattr(get_args(annotation)[0], "model_fields")
