"""The failures that are explained to the user in a short message instead of a traceback."""


class InputError(ValueError):
    """Bad usage or input. The message gives the cause and the remedy, and the command exits with 2."""


class TrainingError(RuntimeError):
    """A run that cannot go on, such as one whose loss is NaN. The command exits with 1."""


class Stopped(KeyboardInterrupt):
    """Training was asked to stop, and did so after saving a checkpoint. The command exits with 1."""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote inside a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises a class of its own."""
    spellings = ("OutOfMemoryError", "can't allocate memory", "out of memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or any(each in f"{type(error).__name__} {error}" for each in spellings)
