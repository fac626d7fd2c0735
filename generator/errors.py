"""The one error that the generator shows to its user."""


class GeneratorError(Exception):
    """Bad input. The message names the file or the setting at fault."""
