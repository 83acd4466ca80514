"""shoal from Python: an engine inside your program, or a client of a running server, with the same methods."""

from shoal.async_client import AsyncClient
from shoal.client import Client
from shoal.engine import AsyncEngine, Engine
from shoal.options import ChatOptions, Options
from shoal.results import (
    Classification,
    Completion,
    Ranked,
    Result,
    ServerInfo,
    ShardInfo,
    Token,
    Tokenized,
    ToolCall,
    Usage,
)
from shoal_proto.errors import (
    AuthenticationError,
    ContextLengthError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    ShoalError,
    StartupError,
    TemplateError,
    ToolError,
    UnavailableError,
)

__all__ = [
    "AsyncClient",
    "AsyncEngine",
    "AuthenticationError",
    "ChatOptions",
    "Classification",
    "Client",
    "Completion",
    "ContextLengthError",
    "Engine",
    "GenerationError",
    "InvalidRequestError",
    "Options",
    "OverloadedError",
    "Ranked",
    "Result",
    "ServerInfo",
    "ShardInfo",
    "ShoalError",
    "StartupError",
    "TemplateError",
    "Token",
    "Tokenized",
    "ToolCall",
    "ToolError",
    "UnavailableError",
    "Usage",
]
