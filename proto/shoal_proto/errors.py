"""Errors whose messages are written for users."""


class ShoalError(Exception):
    """The base of every error that shoal raises on purpose."""


class StartupError(ShoalError):
    """The server cannot start. The message names the cause and the remedy, and is shown without a traceback."""


class InvalidRequestError(ShoalError):
    """The request can never be served as it stands."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt has more tokens than the server takes."""


class TemplateError(InvalidRequestError):
    """The model has no chat template, or it failed on these messages."""


class ToolError(InvalidRequestError):
    """The tools, or the choice among them, cannot be honoured."""


class AuthenticationError(ShoalError):
    """The API key is missing or wrong."""


class OverloadedError(ShoalError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(ShoalError):
    """The server cannot be reached, or is stopping."""


class GenerationError(ShoalError):
    """An accepted request failed."""
