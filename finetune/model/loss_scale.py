"""Dynamic loss scaling, which keeps fp16 gradients from underflowing."""

from dataclasses import dataclass

_STEPS_BEFORE_GROWTH = 2000


@dataclass
class LossScale:
    """`GradScaler`'s policy, in plain numbers.

    The step already knows the gradient's norm over all ranks, which shows any overflow. `GradScaler` would look again,
    and with offloaded gradients it reads its own copy from the GPU without waiting for it.
    """

    enabled: bool
    scale: float = 2.0**16
    good_steps: int = 0

    @property
    def factor(self) -> float:
        return self.scale if self.enabled else 1.0

    def back_off(self) -> bool:
        """Halve the scale after an overflow. False if the scale cannot be the cause."""
        if self.factor <= 1:
            return False
        self.scale, self.good_steps = self.scale / 2, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += self.enabled
        if self.good_steps == _STEPS_BEFORE_GROWTH:
            self.scale, self.good_steps = self.scale * 2, 0
