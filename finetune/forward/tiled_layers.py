"""A long row goes through a whole layer one tile of tokens at a time: norms, projections, attention and MLP.

Only attention looks at other tokens, and only at earlier ones. So all that a layer holds for the whole row is its
input, its output, its keys and values, and their gradients. The backward pass makes the keys and values again, and
then recomputes the tiles from the last to the first, by when each one's keys have their whole gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from finetune.forward.attention import SampleLayout
from finetune.forward.lora import forward_replaced
from finetune.forward.recomputation import DrawingAgain


class Tiles:
    """Of one micro-batch. `note` is told which tokens are going through a layer, and None afterwards."""

    def __init__(
        self,
        layouts: Sequence[SampleLayout],
        sizes: Sequence[int],
        ranks: int,
        saving: Callable[[], AbstractContextManager[Any]],
        note: Callable[[slice | None], None],
    ) -> None:
        self.layouts, self.note, self._saving = layouts, note, saving
        self.spans = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self.key_spans = [slice(span.start * ranks, span.stop * ranks) for span in self.spans]

    @contextmanager
    def through(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """For the forward pass. The tiles are inside a module's hooks, so FSDP gathers its weights once."""
        with ExitStack() as restore:
            for module in modules:
                restore.enter_context(forward_replaced(module, partial(self._forward, module, module.forward)))
                restore.enter_context(_without_checkpointing(module))
            yield

    def _forward(self, module: nn.Module, forward: Callable[..., Tensor], hidden: Tensor, **keywords: Any) -> Any:
        # As inputs, the weights get one gradient for all tiles, which is what DDP and FSDP wait for.
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        calls = _Calls(self, _without_checkpointing(module)(forward), keywords, hidden.device)
        with self._saving():
            return _InTiles.apply(calls, hidden, *trained)  # type: ignore[no-untyped-call]


@contextmanager
def _without_checkpointing(module: nn.Module) -> Iterator[None]:
    """Which would recompute it once more. Some versions of transformers do that around `forward`, and some in it."""
    with ExitStack() as restore:
        if getattr(module, "gradient_checkpointing", False):
            restore.callback(setattr, module, "gradient_checkpointing", True)
            vars(module).update(gradient_checkpointing=False)
        yield


class _Earlier:
    """A layer's keys or its values, with a row for each token."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._rows: Any = None
        self._gradient: Any = None

    def with_tile(self, span: slice, rows: Tensor) -> Tensor:
        if self._rows is None:
            self._rows = rows.new_empty(self._tokens, *rows.shape[1:])
        self._rows[span] = rows
        return self._rows[: span.stop].detach()  # type: ignore[no-any-return]

    def gradient_of_tile(self, span: slice, of_all: Tensor) -> Tensor:
        """With what the later tiles have added."""
        if self._gradient is None:
            self._gradient = torch.zeros_like(self._rows, dtype=torch.float32)
        self._gradient[: span.stop].add_(of_all)
        return self._gradient[span].to(of_all.dtype, copy=True)  # type: ignore[no-any-return]


class _WithEarlier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, earlier: _Earlier, span: slice) -> Tensor:
        ctx.earlier, ctx.span = earlier, span
        return earlier.with_tile(span, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.earlier.gradient_of_tile(ctx.span, gradient), None, None


class _HasKeys(Exception):
    """Ends a layer's forward pass once it has made them."""


class _Calls:
    """A module's forward pass on each tile, which can be made again with the same dropout and autocast."""

    def __init__(
        self, tiles: Tiles, forward: Callable[..., Tensor], keywords: dict[str, Any], device: torch.device
    ) -> None:
        self.tiles, self._forward, self._keywords, self._device = tiles, forward, keywords, device
        self.attends = "sample_layout" in keywords
        self.draws: list[DrawingAgain] = []
        state = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.autocast = partial(torch.autocast, device.type, *state, cache_enabled=False)

    def new_keys_and_values(self) -> list[_Earlier]:
        return [_Earlier(self.tiles.key_spans[-1].stop) for _ in range(2)]

    def __call__(self, number: int, hidden: Tensor, earlier: list[_Earlier], keys_only: bool = False) -> Tensor:
        tiles = self.tiles
        span, layout = tiles.spans[number], tiles.layouts[number]

        def with_earlier(*own: Tensor) -> list[Tensor]:
            pairs = zip(own, earlier, strict=True)
            joined = [_WithEarlier.apply(*pair, tiles.key_spans[number]) for pair in pairs]  # type: ignore[no-untyped-call]
            if keys_only:
                raise _HasKeys
            return joined

        keywords = {name: self._of_tile(given, span) for name, given in self._keywords.items()}
        layout.with_earlier = with_earlier
        tiles.note(span)
        try:
            return self._forward(hidden, **keywords | ({"sample_layout": layout} if self.attends else {}))
        finally:
            layout.with_earlier = None
            tiles.note(None)

    def _of_tile(self, given: Any, span: slice) -> Any:
        """Every tensor that these layers are given has an entry for each token."""
        if isinstance(given, tuple):
            return tuple(self._of_tile(each, span) for each in given)
        if isinstance(given, Tensor):
            return given[span] if given.ndim == 1 else given[:, span]
        return given


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: _Calls, hidden: Tensor, *trained: Tensor) -> Tensor:
        earlier, output = calls.new_keys_and_values(), None
        for number, span in enumerate(calls.tiles.spans):
            calls.draws.append(DrawingAgain(hidden.device))
            of_tile = calls(number, hidden[:, span], earlier)
            output = of_tile.new_empty(hidden.shape) if output is None else output
            output[:, span] = of_tile
        ctx.calls, ctx.trained = calls, trained
        ctx.save_for_backward(hidden)
        assert output is not None
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        calls, [hidden], wants_input = ctx.calls, ctx.saved_tensors, ctx.needs_input_grad[1]
        earlier, tiles = calls.new_keys_and_values(), list(enumerate(calls.tiles.spans))
        for number, span in tiles[:-1] if calls.attends else ():
            with calls.draws[number], calls.autocast(), suppress(_HasKeys):
                calls(number, hidden[:, span], earlier, keys_only=True)
        of_hidden = torch.empty_like(hidden) if wants_input else None
        sums: list[Any] = [None] * len(ctx.trained)
        for number, span in reversed(tiles):
            rows = hidden[:, span].detach().requires_grad_(wants_input)
            with torch.enable_grad(), calls.draws[number], calls.autocast():
                output = calls(number, rows, earlier)
            inputs = [*ctx.trained, *[rows] * wants_input]
            found = list(torch.autograd.grad(output, inputs, upstream[:, span], allow_unused=True))
            if of_hidden is not None:
                of_hidden[:, span] = found.pop()
            sums = list(map(_plus, sums, found))
            del output, found
        of_trained = (
            None if total is None else total.to(each.dtype) for total, each in zip(sums, ctx.trained, strict=True)
        )
        return None, of_hidden, *of_trained


def _plus(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if term is None:
        return total
    return term.to(torch.float32, copy=True) if total is None else total.add_(term)
