"""What jaxev raises and warns."""


class InputError(ValueError):
    """A model, option or file that jaxev cannot use. The message names the cause and the cure."""


class CheckpointError(InputError):
    """A checkpoint that is damaged or belongs to another run. The file is left as it was."""


class ReweightingError(InputError):
    """A new prior that the samples of a finished run cannot support."""


class JaxevWarning(UserWarning):
    """A result that must not be trusted, or an input that has lost precision."""
