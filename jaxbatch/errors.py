"""What jaxbatch raises."""


class InputError(ValueError):
    """A caller's mistake. The message names the value and the remedy."""


class EngineError(RuntimeError):
    """The engine is closed, or a step failed and it can serve no more requests."""


def reported(by_input: bool, reason: str) -> Exception:
    """An error that another process has sent."""
    return (InputError if by_input else EngineError)(reason)
