"""The one place that decides what may not leave the process."""

from tellwhy._scrubbing.shapes import MARK
from tellwhy._scrubbing.structures import scrub_attributes, scrub_value
from tellwhy._scrubbing.text import (
    find_secrets,
    register_pattern,
    register_secret,
    revision,
    scrub,
    scrub_emails,
    scrubbed_excerpt,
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
    "scrubbed_excerpt",
]
