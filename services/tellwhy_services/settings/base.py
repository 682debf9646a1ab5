"""What every section of the config is made of."""

import ipaddress
import re
from datetime import timedelta
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainValidator

from tellwhy_services.times import parse_duration


class Section(BaseModel):
    """A table of the config. A validator's `ValueError` says the fix, and quotes no secret."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False
    )


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(value: object) -> Address:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", str(value).strip())
    if not match or int(match[3]) > 65_535:
        raise ValueError('write a host and a port, like "127.0.0.1:8787"')
    return Address(match[1] or match[2], int(match[3]))


def _variable_name(value: str) -> str:
    # Not quoted: the usual mistake is to paste the secret itself.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError('give the name of an environment variable, like "MY_KEY", not its value')
    return value


def _http_url(value: str) -> str:
    try:
        parts = urlsplit(value)
        usable = parts.port != 0 and (parts.hostname or "").encode("idna")
    except ValueError:
        raise ValueError("its host or port is not valid") from None
    if parts.scheme not in ("http", "https") or not usable or re.search(r"\s", value):
        raise ValueError("write a whole URL that starts with https:// or http://")
    return value


Listen = Annotated[Address, PlainValidator(_address)]
TimeSpan = Annotated[timedelta, PlainValidator(lambda value: parse_duration(str(value)))]
VariableName = Annotated[str, AfterValidator(_variable_name)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
