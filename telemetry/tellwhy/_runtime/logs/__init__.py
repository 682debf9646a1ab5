"""Logs from loguru and from `logging`, scrubbed and written as one stream."""

from tellwhy._runtime.logs._console import write_to_stderr
from tellwhy._runtime.logs._loguru import adopt_loguru
from tellwhy._runtime.logs._standard import adopt_logging

__all__ = ["adopt_logging", "adopt_loguru", "write_to_stderr"]
