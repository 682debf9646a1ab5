"""The stream reader that the gateway and the worker share."""

from tellwhy._diagnosis.streams import StreamReader, Usage
from tellwhy._protocols.sse import StreamEvent

__all__ = ["StreamEvent", "StreamReader", "Usage"]
