"""One process's peak memory by part. The tests hold these sums against what autograd really keeps."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from finetune.config.schema import Settings
from finetune.forward.execution import Execution, checkpointed_layers
from finetune.forward.flash_attention import has_flash, suits_flash
from finetune.forward.head import rows_per_chunk
from finetune.forward.host_embeddings import BLOCK_ELEMENTS
from finetune.forward.mixers import FULLEST_PADDING
from finetune.forward.tiled_attention import EXPLICIT_QUERIES, tile_queries, vector_width
from finetune.memory.layer_widths import Heads, LayerWidths
from finetune.memory.shape import Shape, Weights, summed
from finetune.memory.workload import Load
from finetune.model.precision import Precision
from finetune.parallel.pipeline import layers_of_stage
from finetune.parallel.world import World, mesh_shape

# Python with its libraries; or CUDA's context and workspaces.
_RUNTIME = {"cpu": 0.52 * 2**30, "mps": 0.52 * 2**30, "cuda": 2**30}
_COMPILER = 0.1 * 2**30
_KERNELS, _UNBOUNDED_KERNELS = 0.12 * 2**30, 0.6 * 2**30  # oneDNN's, for products in 16 bits
# Allocators leave gaps between the tensors that come and go.
_GAPS = 1.08
_GAP_AFTER_RECOMPUTED = 0.22  # of a layer's activations, which glibc cannot reuse around the one tensor that stays
_ROTARY_TABLES = 2
_HALF_A_CHUNK = 32  # tokens. Linear attention pads each sample to whole chunks
_MOMENT_BYTES = {"anyprecision": 4, "adamw_8bit": 2.06}

Parts = dict[str, int]


@dataclass(frozen=True)
class Estimator:
    settings: Settings
    shape: Shape
    precision: Precision
    world: World
    pixel_values: int = 0
    teacher: Shape | None = None
    reference: Shape | None = None  # one that stays in memory, and is not the trained model as it started

    @property
    def takes_fast_path(self) -> bool:
        return self.settings.fast_path and not self.shape.needs_stock_forward

    def peak(self, execution: Execution, loads: Sequence[Load]) -> Parts:
        """At the largest micro-batch, on the first or the last stage of a pipeline, whichever needs more."""
        stages = {0, self.world.stages - 1}
        estimates = [self._parts(execution, self._of_a_rank(load), stage) for load in loads for stage in stages]
        return max(estimates, key=lambda parts: sum(parts.values()))

    def on_host(self, execution: Execution, loads: Sequence[Load]) -> int:
        """The layers' inputs that a process keeps outside its GPU."""
        if self._on_host or not execution.offloads_activations:
            return 0
        layers, tokens = len(self.shape.layers), max(self._of_a_rank(load).tokens for load in loads)
        inputs = checkpointed_layers(execution.checkpointed_part, layers) + execution.tiles_layers
        return inputs * tokens * self.shape.hidden * self._residual

    def _of_a_rank(self, load: Load) -> Load:
        return load.part(-(-load.tokens // self.world.context_size))

    def _parts(self, execution: Execution, load: Load, stage: int) -> Parts:
        settings, shape, world = self.settings, self.shape, self.world
        on_host, is_last = self._on_host, stage == world.stages - 1
        layers = [shape.layers[number] for number in layers_of_stage(len(shape.layers), stage, world.stages)]
        ends = [shape.embedding] * (stage == 0 or shape.is_tied) + [shape.head] * is_last
        held = summed([*layers, *([] if execution.offloads_embeddings and not on_host else ends), shape.rest])
        shards = mesh_shape(settings.fsdp_config, world).shards if settings.enable_fsdp else 1
        is_offloaded = settings.enable_fsdp and settings.fsdp_config.fsdp_cpu_offload and not on_host
        share = 0 if is_offloaded else 1 / (shards * world.tensor_size)

        stored = self.precision.weights.itemsize
        trained = held.trained * (4 if settings.use_peft else stored) * share
        moments = _MOMENT_BYTES.get(settings.optimizer)
        optimizer = held.trained * moments * share if moments else 2 * trained
        head = self._head(execution, load) * is_last
        kept, in_backward = self._activations(execution, load, layers, min(load.passes, world.stages - stage))
        gaps = 1 if on_host and not self._keeps_freed else _GAPS
        if not self._keeps_freed:  # a GPU's allocator gives the head's room to the backward pass, and glibc seldom does
            in_backward = max(in_backward - head, 0)
        parts = {
            "weights": (held.frozen * stored + held.packed_bytes) * share + trained,
            # DDP sums in buckets of its own, beside the gradients that accumulate.
            "gradients": trained
            * (2 if world.token_size > 1 and not (settings.enable_fsdp or world.splits_model) else 1),
            "optimizer": optimizer,
            "activations": gaps * (kept + in_backward),
            "head": gaps * head,
            "runtime": _RUNTIME[world.device.type] + self._host_kernels(execution) * on_host,
        }
        if shape.tower and self.pixel_values:
            itemsize, recomputed = self.precision.compute.itemsize, bool(execution.checkpointed_part)
            parts["vision"] = _GAPS * shape.tower.activations(self.pixel_values, itemsize, recomputed)
        if self.teacher:
            parts["teacher"] = self._teacher(self.teacher, load)
        if settings.reads_prompts and settings.has_reference:
            other = self.reference and self.reference.weights
            parts["reference"] = (other.dense * stored + other.packed_bytes) * share if other else trained
        if settings.enable_fsdp:
            unreduced = 4 * held.trained if execution.reduces_once and load.passes > 1 else 0
            parts["gathered"] = (self._gathered(layers, ends) + unreduced) / world.tensor_size
        elif load.passes == 1:  # the gradients then appear while the activations go
            parts["activations"] = max(parts["activations"] - trained, 0)
        if world.device.type != "cuda" and (settings.save_model or settings.save_steps):
            parts["checkpoint"] = trained + (
                held.trained * 8 * share if settings.optimizer == "adamw_8bit" else optimizer
            )
        return {name: round(size) for name, size in parts.items()}

    def with_sampling(self, parts: Parts, execution: Execution, longest: int, is_padded: bool = True) -> Parts:
        """Sampling and the update take turns, so the cache first gets the room that the update has left."""
        shape, computed, tokens = self.shape, self.precision.compute.itemsize, execution.cached_tokens
        # Autocast keeps its copies of fp32 weights while it lasts, and the rotary embedding gives keys in fp32.
        casts = self.precision.weights.itemsize > computed and not self.settings.enable_fsdp
        of_layers = [layer.heads.key * (computed + (4 if casts else computed)) for layer in shape.widths]
        cache = tokens * (sum(of_layers) + max(of_layers))  # a layer is copied as it grows
        widest = max(3 * layer.mlp + 2 * layer.experts.chosen * layer.experts.width for layer in shape.widths)
        prompts = max(tokens // self.settings.num_generations, longest)
        mask = longest * (is_padded or any(layer.heads.window for layer in shape.widths))
        at_work = prompts * (widest + 4 * shape.hidden + mask) * computed + tokens // longest * shape.vocabulary * 16
        sampling = {"generation cache": round(_GAPS * (cache + at_work + casts * shape.weights.dense * computed))}
        if execution.samples_gathered:
            sampling["gathered for sampling"] = shape.weights.dense * computed + shape.weights.packed_bytes
        parts, left = parts | sampling, sum(sampling.values())
        for name in ("activations", "head", "gradients"):
            shared = min(left, parts[name])
            parts[name], left = parts[name] - shared, left - shared
        return parts

    def _teacher(self, teacher: Shape, load: Load) -> float:
        """Its weights, its last hidden states for a step's targets, and a chunk of its probabilities."""
        computed, world = self.precision.compute.itemsize, self.world

        def size(weights: Weights) -> int:
            return weights.dense * computed + weights.packed_bytes

        held: float = size(teacher.weights)
        if self.settings.shards_model:  # beside its shards: its whole head, and what FSDP gathers
            held = (
                held / world.size
                + 2 * teacher.vocabulary * teacher.hidden * computed
                + 3 * max(map(size, teacher.layers))
            )
        rows = min(load.targets, rows_per_chunk(self.shape.vocabulary, world.device))
        states = load.targets * world.context_size * (load.passes + 2)  # each rank gathers a row's, in two forms
        return held + states * teacher.hidden * computed + _GAPS * rows * teacher.vocabulary * 8

    def _host_kernels(self, execution: Execution) -> float:
        cached = _UNBOUNDED_KERNELS if "small_kernel_cache" in execution.disabled else _KERNELS
        return _COMPILER * (execution.compile_cache is not None) + cached * (self.precision.compute.itemsize == 2)

    def _gathered(self, layers: list[Weights], ends: list[Weights]) -> float:
        """FSDP's whole copies: the root, the blocks in use and in transit, and one block's gradient with its buffer."""
        computed = self.precision.compute.itemsize
        root = summed([self.shape.rest, *ends * self.shape.is_tied])
        blocks = layers + ends * (not self.shape.is_tied)
        sizes = sorted(block.dense * computed + block.packed_bytes for block in blocks)
        in_use = sum(sizes[-2:] if self.settings.fsdp_config.reshards else sizes) + sizes[-1]
        return root.dense * computed + in_use + max(block.trained for block in [root, *blocks]) * (computed + 4)

    def _activations(
        self, execution: Execution, load: Load, layers: list[Weights], in_flight: int
    ) -> tuple[float, float]:
        """What the forward passes keep, and what comes on top in one layer's backward pass."""
        shape, computed, on_host = self.shape, self.precision.compute.itemsize, self._on_host
        recomputed, own = checkpointed_layers(execution.checkpointed_part, len(layers)), load
        if is_tiled := execution.tiles_layers and load.tokens > execution.token_budget:
            load, recomputed = load.part(execution.token_budget), len(layers)
        between_layers = own.tokens * shape.hidden * self._residual
        of_layer = self.kept_by_layer(execution, load)
        kept = (len(layers) - recomputed) * of_layer
        if on_host or not execution.offloads_activations:
            kept += recomputed * between_layers
        kept += recomputed * of_layer * _GAP_AFTER_RECOMPUTED * self._keeps_freed
        has_masks = self._fuses_layers(execution) and self.world.tensor_size == 1 and shape.widths[0].is_fused
        if shape.lora and shape.lora.lora_dropout and has_masks:  # their tables
            kept += load.tokens * sum({each.inputs for layer in self._kinds for each in layer.adapted}) * computed
        at_work = max(
            self._kept(layer, execution, load) * bool(recomputed)
            + self._in_backward(layer, execution, load)
            + self._of_other_keys(layer.heads, execution, own, is_tiled)
            for layer in self._kinds
        )
        is_offloaded = execution.offloads_activations and not on_host
        at_work += between_layers * is_offloaded  # the next layer's input, on its way back
        if is_tiled:  # a layer's input and two gradients; or the last hidden states, in four forms
            at_work += between_layers * (2 + is_offloaded) + max(each.trained for each in layers) * (computed + 4)
            at_work = max(at_work, between_layers * (2 + is_offloaded) + 2 * own.targets * shape.hidden * computed)
            at_work += own.tokens * _ROTARY_TABLES * max(each.heads.size for each in self._kinds) * self._residual
        unpacked = shape.largest_matrix * (8 if on_host else computed) * bool(self.settings.quantization)
        return kept * in_flight, at_work + unpacked

    def _of_other_keys(self, heads: Heads, execution: Execution, own: Load, is_tiled: bool) -> float:
        """In one attention's backward pass, for the keys and values of other tiles and of other ranks."""
        computed, ranks = self.precision.compute.itemsize, self.world.context_size
        if not (is_tiled or ranks > 1):
            return 0
        group = heads.query // max(heads.key, 1)
        if self._uses_flash(heads, execution):  # whose gradients are first made for each query head
            size = (1 + group) * computed + (ranks > 1) * (computed + 4)
        elif self._on_host and not self._is_explicit(heads, execution):
            size = (1 + is_tiled) * computed + 4
        else:
            size = 2 * group * computed + 8
        held = (computed + 4) * is_tiled
        return own.tokens * ranks * 2 * heads.key * (size + held) / self.world.tensor_size

    def _in_backward(self, layer: LayerWidths, execution: Execution, load: Load) -> float:
        shape, computed, split = self.shape, self.precision.compute.itemsize, self.world.tensor_size
        heads, experts = layer.heads, layer.experts
        of_experts = experts.chosen * max(2 * shape.hidden + experts.width, shape.hidden + 4 * experts.width)
        size = load.tokens * (max(4 * layer.mlp, of_experts) * computed / split + 4 * shape.hidden * 4)
        if experts.number and not self.settings.use_peft and load.passes > 1:  # a stack's gradient, before it is added
            size += shape.largest_matrix * (computed + 4 * (computed != 4))
        if self._is_explicit(heads, execution):
            return size + min(EXPLICIT_QUERIES, load.longest) * heads.number * load.longest * 16 / split
        if not self._uses_flash(heads, execution):
            return size + 2 * self._tile * heads.number * load.longest * computed / split
        if 0 < heads.window < load.longest:  # each sample gets a copy of the shared keys in its window
            return size + load.keys * heads.key * (4 * computed + 4) / split
        return size

    def kept_by_layer(self, execution: Execution, load: Load) -> float:
        """What the backward pass needs of an average layer."""
        total = sum(count * self._kept(layer, execution, load) for layer, count in self._kinds.items())
        return total / len(self.shape.widths)

    def _kept(self, layer: LayerWidths, execution: Execution, load: Load) -> float:
        settings, shape, computed, on_host = self.settings, self.shape, self.precision.compute.itemsize, self._on_host
        heads, experts, lora = layer.heads, layer.experts, shape.lora
        is_fused = self._fuses_layers(execution) and layer.is_fused
        inputs = {each.reads: each.inputs for each in layer.adapted}
        if not settings.use_peft:
            inputs = {"norms": 2 * shape.hidden, "attended": heads.query, "gated": layer.mlp}
        widths = heads.query + heads.normed + heads.others + 2 * layer.mlp
        widths += heads.query * ("attended" in inputs or not (on_host and self.takes_fast_path))
        inputs.pop("attended", None)
        others = layer.norms * shape.hidden * self._residual
        if not is_fused:
            widths += layer.mlp
            others = layer.norms * shape.hidden * (4 + self._residual * (not settings.use_peft))
        fuses_projections = is_fused and self.world.tensor_size == 1
        if not fuses_projections and lora and lora.lora_dropout:  # each adapter keeps its own input, and a mask
            others += sum(each.inputs for each in layer.adapted) * (computed + (computed if on_host else 1))
        else:
            widths += layer.loose_norms * shape.hidden * bool(inputs) if fuses_projections else sum(inputs.values())
        if lora:
            products = 2 if lora.use_dora and lora.lora_dropout and fuses_projections else 1
            widths += sum(each.rank for each in layer.adapted) * products
            widths += sum(each.outputs for each in layer.adapted) * lora.use_dora * (1 if fuses_projections else 3)
        if experts.number:  # beside what their products keep, the router's probabilities
            widths += shape.hidden + experts.chosen * (experts.width + experts.ranks)
            others += 4 * experts.number + 48 * experts.chosen
        # SDPA gets the keys and values once for each head.
        is_explicit = self._is_explicit(heads, execution)
        is_grouped = on_host or is_explicit or self._uses_flash(heads, execution)
        of_keys = 2 * (heads.key if is_grouped else heads.query) * self.world.context_size
        elements: float = load.tokens * (widths + of_keys)
        if on_host and self.takes_fast_path and not is_explicit:
            masked = load.tokens * (self._tile + vector_width(self.precision.compute) // 2) // 2
            pairs = min(load.kept_pairs, load.tokens * (heads.window or load.longest))
            elements += heads.number * (pairs + masked * bool(pairs))
        weights = shape.layers[-1]
        if not settings.enable_fsdp and computed != 4:  # matrices in fp32 are kept as they were cast
            elements += weights.trained * (settings.use_peft or self._residual == 4)
            elements += weights.frozen * (self._residual == 4)
        of_mixer = load.keys * (1 + FULLEST_PADDING / 2) * (layer.mixer[0] * computed + layer.mixer[1] * 4)
        of_mixer += load.samples * _HALF_A_CHUNK * layer.mixer[1] * 4
        return elements * computed / self.world.tensor_size + load.tokens * others + of_mixer

    def _head(self, execution: Execution, load: Load) -> float:
        shape, computed = self.shape, self.precision.compute.itemsize
        if execution.offloads_embeddings and self.takes_fast_path:
            block = min(BLOCK_ELEMENTS // max(load.targets, shape.hidden), shape.vocabulary)
            logits = load.targets * (4 + computed * (computed != 4))
            return block * (shape.hidden * computed + logits) + load.targets * shape.hidden * (4 + 4 * computed)
        rows = min(load.targets, rows_per_chunk(shape.vocabulary, self.world.device))
        is_fused = self.takes_fast_path and "fused_loss" not in execution.disabled and self.world.tensor_size == 1
        is_fused &= shape.has_plain_head and self.precision.compute != torch.float16 and not execution.bucketed
        is_fused &= self.settings.objective == "sft"
        logits = rows * (computed + 4 * (computed != 4) if is_fused else computed + 12)
        logits += rows * shape.caps_logits * (computed + 4)
        if not self.takes_fast_path:
            logits = load.tokens * 2 * computed + load.targets * 12
        matrix = 4 * shape.trains_head + computed * (self._residual != computed)
        return shape.vocabulary * (logits + shape.hidden * matrix) / self.world.tensor_size

    def _fuses_layers(self, execution: Execution) -> bool:
        return self.takes_fast_path and "fused_layers" not in execution.disabled

    @cached_property
    def _kinds(self) -> Counter[LayerWidths]:
        return Counter(self.shape.widths)

    def _is_explicit(self, heads: Heads, execution: Execution) -> bool:
        return (heads.is_capped or heads.has_sinks) and not self._uses_flash(heads, execution)

    def _uses_flash(self, heads: Heads, execution: Execution) -> bool:
        """A GPU that is not in this machine is taken to be a recent one."""
        device, dtype, size = self.world.device, self.precision.compute, heads.size
        if device.type != "cuda" or "flash_attention" in execution.disabled:
            return False
        if heads.is_capped or not suits_flash(size, size):
            return False
        return has_flash(device, dtype) if torch.cuda.is_available() else dtype != torch.float32

    @property
    def _on_host(self) -> bool:
        return self.world.device.type == "cpu"

    @property
    def _keeps_freed(self) -> bool:
        """glibc does, unless it is told to map each tensor apart."""
        return self._on_host and "MALLOC_MMAP_THRESHOLD_" not in os.environ

    @property
    def _tile(self) -> int:
        return tile_queries(self.precision.compute)

    @property
    def _residual(self) -> int:
        """The bytes of a number between the layers, which has the embedding's dtype."""
        dtype: torch.dtype = self.precision.compute if self.settings.enable_fsdp else self.precision.weights
        return dtype.itemsize
