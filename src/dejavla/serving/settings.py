"""The settings of a server."""

from typing import Annotated

from pydantic import Field

from dejavla.settings import Count, Positive, Settings


class ServeSettings(Settings):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """0 picks a free one."""
    api_key: Annotated[str | None, Field(repr=False)] = None
    """What clients must present. Prefer the variable DEJAVLA_API_KEY, which other users cannot list."""
    prompt: str | None = None
    """The instruction for clients that send none. A policy with one task needs none."""
    cameras: dict[str, str] = Field(default_factory=dict)
    """Pairs of a camera of the policy and the name that clients send it under."""
    execute: Count | None = None
    """Actions that run from each chunk, where the client does not decide. By default the run's."""
    max_batch: Count = 16
    """Waiting requests that share one pass of the model."""
    max_connections: Count = 128
    """Further clients are turned away."""
    idle_seconds: Positive = 3600
    """A connection that sends no message for so long is closed."""
