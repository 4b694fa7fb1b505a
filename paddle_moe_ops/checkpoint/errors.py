class CheckpointError(ValueError):
    """A checkpoint that cannot be read. The message names the file or tensor, and the cause."""
