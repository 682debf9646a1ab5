"""`[retention]`."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import ByteSize, TypeAdapter, ValidationError, model_validator
from pydantic.functional_validators import PlainValidator

from tellwhy_services.settings.base import Section, TimeSpan

_MIN_SIZE_BYTES = 1_000_000


def _size(value: object) -> int:
    # A bare number is refused: 500 could be meant as megabytes, and would empty the store.
    try:
        size = TypeAdapter(ByteSize).validate_python(value)
    except ValidationError:
        size = None
    if size is None or not str(value).strip().upper().endswith("B") or "," in str(value):
        raise ValueError('write a size with its unit, like "500MB" or "1.5GB"')
    if size < _MIN_SIZE_BYTES:
        raise ValueError('give at least "1MB"')
    return int(size)


class RetentionSection(Section):
    successes: TimeSpan = timedelta(days=7)
    failures: TimeSpan = timedelta(days=30)
    events: TimeSpan = timedelta(days=90)
    max_size: Annotated[int, PlainValidator(_size)] = 10_000_000_000

    @model_validator(mode="after")
    def _keeps_what_explains(self) -> Self:
        if not self.failures or not self.events:
            raise ValueError('a span of 0 would keep nothing. To keep all, write "36500d"')
        if self.failures < self.successes:
            raise ValueError("failures must be kept at least as long as successes. Set both")
        return self
