"""A network is a hashable `Architecture` plus a flat dictionary of parameters.

`jax.jit` takes the architecture as a static argument and the parameters as data. So checkpoints
with one architecture share compiled programs, and the stored format is independent of Flax.
"""

import abc
import dataclasses
import functools
import pkgutil
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from captioner import config
from captioner.config import plugins
from captioner.errors import InputError, format_item_list
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.interface import Reading, Weights
from captioner.models.packing import PackedCaptions
from captioner.models.regions import RegionProjection, compute_feature_statistics
from captioner.runtime.compiler import jit_by_precision

_NETWORKS_PACKAGE = "captioner.models.kinds"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything that defines a network except its parameter values."""

    config: config.Model
    vocab: int
    """Vocabulary size."""
    max_length: int
    """Maximum caption length in tokens, including EOS."""
    feature_shape: tuple[int, int]
    """`(regions, features)` of one image's encoder output."""
    precision: str
    network_class: type["Captioner"] = dataclasses.field(init=False, repr=False)
    """The class that `config.kind` names. Editing a plugin's file gives a new class and hash."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "network_class", load_network_class(self.config.kind))

    def init_params(self, seed: int, sample_features: np.ndarray) -> Weights:
        """Returns random parameters, with the normalization statistics of `sample_features`."""
        # One jitted program: run eagerly, each operation would compile for each shape.
        params = _init_random_params(self.precision)(self, np.uint32(seed))
        statistics = compute_feature_statistics(sample_features)
        return params | {f"regions.{name}": value for name, value in statistics.items()}

    def build_network(self, params: Weights) -> "Captioner":
        """Returns the NNX module with these `params`."""
        graph_def, shapes = _trace_network(self)
        flat_state = {path: nnx.Param(params[_format_param_name(path)]) for path in shapes}
        return nnx.merge(graph_def, nnx.from_flat_state(flat_state))

    def check_param_shapes(self, params: Weights, source: object) -> None:
        """Raises `InputError` unless `params`, loaded from `source`, have the network's shapes."""
        _, shapes = _trace_network(self)
        expected = {_format_param_name(path): shape for path, shape in shapes.items()}
        actual = {name: param.shape for name, param in params.items()}
        if mismatched_names := sorted({name for name, _ in expected.items() ^ actual.items()}):
            raise InputError(
                f"Checkpoint {source} does not fit model.kind={self.config.kind}. These parameters "
                f"are missing, unexpected or of another shape:"
                f"{format_item_list(mismatched_names, 5)}"
            )

    def _create_network(self, seed: int | Array) -> "Captioner":
        return self.network_class(self, nnx.Rngs(seed), **self.config.plugin_settings)


class Captioner(nnx.Module, abc.ABC):
    """Base class of caption decoders that are trained from scratch.

    `memory` (the encoded image) and `state` (the decoding state) are any pytrees that the subclass
    defines. `width` is the number of hypotheses per image.
    """

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        self.regions = RegionProjection(
            architecture.feature_shape, architecture.config.size, architecture.precision, rngs
        )

    @abc.abstractmethod
    def encode(
        self, features: Float[Array, "batch regions features"], dropout: Dropout = NO_DROPOUT
    ) -> Any:
        """Returns the memory that an image's captions share. Its first leaf is `[batch, ...]`."""

    @abc.abstractmethod
    def __call__(
        self,
        memory: Any,
        tokens: Int[Array, "batch length"],
        positions: Int[Array, "batch length"],
        dropout: Dropout = NO_DROPOUT,
    ) -> tuple[Float[Array, "batch length vocab"], Float[Array, "batch length regions"]]:
        """Returns logits and attention weights under teacher forcing.

        `tokens` holds packed captions: a new one starts wherever `positions` is 0.
        """

    @abc.abstractmethod
    def start(self, memory: Any, width: int) -> Any:
        """Returns the initial decoding state, with `width` empty hypotheses per image."""

    @abc.abstractmethod
    def step(
        self, state: Any, tokens: Int[Array, "batch width"], position: Array
    ) -> tuple[Float[Array, "batch width vocab"], Float[Array, "batch width regions"], Any]:
        """Decodes one position. Returns logits, attention weights and the next state."""

    @abc.abstractmethod
    def reorder(self, state: Any, parents: Int[Array, "batch width"]) -> Any:
        """Returns the state in which hypothesis `i` continues from hypothesis `parents[:, i]`.

        A search may change the number of hypotheses here, up to the `width` given to `start`.
        """

    def penalty(
        self, memory: Any, attention: Float[Array, "batch captions regions"]
    ) -> Array | float:
        """Returns each caption's auxiliary loss, given its `attention` summed over tokens."""
        return 0.0

    def read(self, memory: Any, packed: PackedCaptions, width: int, dropout: Dropout) -> Reading:
        """Runs teacher forcing and `penalty`. Override it if the penalty needs the targets."""
        logits, attention = self(memory, packed.inputs, packed.positions, dropout)
        penalties = self.penalty(memory, packed.sum_by_caption(attention, width))
        return Reading(
            packed=packed, width=width, logits=logits, attention=attention, penalties=penalties
        )


def load_network_class(kind: str) -> type[Captioner]:
    """Returns the class that `kind` names: a built-in network, an entry point or `FILE.py:NAME`."""
    modules = pkgutil.iter_modules(pkgutil.resolve_name(_NETWORKS_PACKAGE).__path__)
    built_in = {module.name: f"{_NETWORKS_PACKAGE}.{module.name}:Model" for module in modules}
    network_class = plugins.load_plugin("model", kind, built_in)
    if not (isinstance(network_class, type) and issubclass(network_class, Captioner)):
        raise InputError(f"model.kind={kind} must be a subclass of Captioner or Recurrent.")
    if missing_methods := ", ".join(sorted(network_class.__abstractmethods__)):
        raise InputError(
            f"model.kind={kind} does not implement these abstract methods: {missing_methods}."
        )
    return network_class


@functools.partial(jit_by_precision, static_argnums=0)
def _init_random_params(architecture: Architecture, seed: Array) -> Weights:
    state = nnx.state(architecture._create_network(jax.random.key(seed)))
    return {_format_param_name(path): leaf[...] for path, leaf in nnx.to_flat_state(state)}


@functools.cache
def _trace_network(architecture: Architecture) -> tuple[nnx.GraphDef, dict[tuple, tuple]]:
    """Returns the graph definition and each parameter's shape by path, allocating nothing."""
    graph_def, state = nnx.split(nnx.eval_shape(lambda: architecture._create_network(0)))
    return graph_def, {path: leaf.shape for path, leaf in nnx.to_flat_state(state)}


def _format_param_name(path: tuple) -> str:
    return ".".join(map(str, path))
