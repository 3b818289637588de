"""Expected failures. Each message names the place, the cause and the remedy."""


class SilvicError(Exception):
    """A failure that is shown as one message, without a traceback."""

    exit_code = 1


class InputError(SilvicError, ValueError):
    """Bad arguments or input data."""

    exit_code = 2


class ModelError(InputError):
    """A model that is damaged, or that cannot be scored exactly."""


class DeviceError(SilvicError):
    """A device that was asked for is absent, or cannot be set up."""

    exit_code = 2


class CheckError(SilvicError):
    """A check on the scores failed."""

    exit_code = 3


class RunError(SilvicError):
    """Storage, a worker, a running device or another run got in the way."""
