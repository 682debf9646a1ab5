"""How much one request may hold."""

from tellwhy_services.ingest.records import TooLarge

MAX_BYTES = 64 << 20
# About what that many bytes of real spans hold. Decoded, an empty object takes 90 times its size.
MAX_OBJECTS = 4_000_000


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise TooLarge("It is larger than 64 MiB. Make the batches smaller.")


def check_objects(count: int) -> None:
    if count > MAX_OBJECTS:
        raise TooLarge(f"It holds more than {MAX_OBJECTS:,} objects. Make the batches smaller.")
