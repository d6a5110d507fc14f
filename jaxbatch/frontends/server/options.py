"""The server's own flags."""

import os

from pydantic import Field, SecretStr

from jaxbatch.errors import InputError
from jaxbatch.validation import Integer, Options, Real


class ServerOptions(Options):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: Integer = Field(default=8000, ge=0, le=65535)
    """0: any free port."""
    api_key: SecretStr | None = None
    """What clients of /v1 must send as a bearer token. Default: JAXBATCH_API_KEY."""
    served_model_name: str | None = Field(default=None, min_length=1)
    """The model's name in requests. Default: as --model spells it."""
    max_open_requests: Integer = Field(default=2048, ge=1)
    """Most prompts that run or wait. Further ones get 429."""
    max_body_bytes: Integer = Field(default=16 * 2**20, ge=1)
    """A longer body gets 413."""
    stall_timeout: Real = Field(default=120, gt=0)
    """Seconds without a step, with requests open, after which /health fails."""
    drain_timeout: Real = Field(default=25, ge=0)
    """Seconds that open requests get to end after SIGTERM."""
    warmup: bool = True
    """Compile every program before listening."""

    def key(self) -> bytes | None:
        key = os.environ.get("JAXBATCH_API_KEY")
        if self.api_key is not None:
            key = self.api_key.get_secret_value()
        if key is not None and not key.strip():  # likely a variable that was never set
            raise InputError("the API key is empty: fill or drop --api-key and JAXBATCH_API_KEY")
        return None if key is None else os.fsencode(key.strip())
