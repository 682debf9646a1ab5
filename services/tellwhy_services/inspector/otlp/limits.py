"""How much one request may hold."""

from tellwhy_services.inspector.otlp.records import TooLarge

MOST_BYTES = 64 << 20
# About what that many bytes of real spans hold. Decoded, an empty object takes 90 times its size.
MOST_OBJECTS = 4_000_000


def check_bytes(count: int) -> None:
    if count > MOST_BYTES:
        raise TooLarge("It is larger than 64 MiB. Make the batches smaller.")


def check_objects(count: int) -> None:
    if count > MOST_OBJECTS:
        raise TooLarge(f"It holds more than {MOST_OBJECTS:,} objects. Make the batches smaller.")
