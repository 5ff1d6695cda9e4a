"""The exceptions that Jitney raises on purpose."""

from typing import Any


class JitneyError(ValueError):
    """Input that Jitney refuses. The message names the cause and, where there is one, the remedy."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A subclass may take other arguments than its message. A process pool hangs on an error it cannot unpickle."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class ComputeError(RuntimeError):
    """The input was acceptable, but the device failed or the model produced numbers that cannot be trusted."""
