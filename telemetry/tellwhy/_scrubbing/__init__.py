"""The one place that decides what may not leave the process."""

from tellwhy._scrubbing._shapes import MARK
from tellwhy._scrubbing._structures import scrub_attributes, scrub_value
from tellwhy._scrubbing._text import (
    find_secrets,
    register_pattern,
    register_secret,
    revision,
    scrub,
    scrub_emails,
)

__all__ = [
    "MARK",
    "find_secrets",
    "register_pattern",
    "register_secret",
    "revision",
    "scrub",
    "scrub_attributes",
    "scrub_emails",
    "scrub_value",
]
