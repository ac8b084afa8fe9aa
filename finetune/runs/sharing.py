"""Whether all hosts see the same run's folder. Every rank writes its shards there, and the first has to find them."""

import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from finetune.errors import InputError
from finetune.parallel.world import World
from finetune.tracking.folder import seen_in_time


def check_shared(output_dir: Path, world: World) -> None:
    """The first rank leaves a file for the others to find. It makes no folder, since the run may yet be refused."""
    if world.size == 1:
        return
    with ExitStack() as stack:

        def leave_marker() -> tuple[Path, str]:
            nearest = next(path for path in (output_dir, *output_dir.parents) if os.path.lexists(path))
            try:
                handle, name = tempfile.mkstemp(dir=nearest, prefix=".finetune-")
                stack.callback(os.unlink, name)
                os.close(handle)  # an object store shows a file only once it is closed
            except OSError as error:
                raise InputError(
                    f"Cannot write to {nearest}: {error.strerror}. Choose another --output_dir."
                ) from error
            return nearest / Path(name).name, socket.gethostname()

        def find_marker() -> None:
            if not seen_in_time(lambda: os.path.lexists(marker)):
                raise InputError(
                    f"Rank {world.rank} on the host {socket.gethostname()} does not see the same {output_dir} as "
                    f"rank 0 on {first_host}, and all ranks write their checkpoints there. "
                    "Put --output_dir on shared storage, under the same path on every host."
                )

        marker, first_host = world.on_main(leave_marker)
        world.on_each(find_marker)
