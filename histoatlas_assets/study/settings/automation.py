"""The ``[automation]`` settings section: retries, the sensor and the schedule."""

from typing import Annotated
from zoneinfo import available_timezones

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from histoatlas_assets.strict_toml import StrictModel


class AutomationSettings(StrictModel):
    max_attempts: PositiveInt = 3
    checkpoint_seconds: NonNegativeFloat = 5.0
    poll_seconds: PositiveInt = 30
    settle_seconds: NonNegativeFloat = 30.0
    batch_size: NonNegativeInt = 20
    nightly_cron: Annotated[str, Field(pattern=r"^\S+( \S+){4}$")] = "0 2 * * *"
    timezone: str = "UTC"

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        if name not in available_timezones():
            raise ValueError(f"unknown time zone {name!r}. Use an IANA name such as 'Europe/Paris'")
        return name
