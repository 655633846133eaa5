"""How a forward pass runs: in which graph and at what size, or why in none."""

from typing import Literal, NamedTuple, get_args

# Weakest first: data-parallel ranks settle on the lowest. Kernels use the indices.
GraphMode = Literal["NONE", "PIECEWISE", "FULL"]
GRAPH_MODES: tuple[GraphMode, ...] = get_args(GraphMode)
EAGER, PIECEWISE, FULL = range(len(GRAPH_MODES))

# Why a batch runs without a graph.
Reason = Literal[
    "graphs_disabled",
    "above_max_capture_size",
    "not_uniform_decode",
    "no_decode_graph",
    "data_parallel",
    "context_above_max_capture_size",
    "attention_state",
    "engine_choice",
]
REASONS: tuple[Reason, ...] = get_args(Reason)
REASON_CODES: tuple[Reason | None, ...] = None, *REASONS
HAS_GRAPH, GRAPHS_DISABLED, ABOVE_MAX_SIZE, NOT_UNIFORM_DECODE, NO_DECODE_GRAPH = range(5)
DATA_PARALLEL, CONTEXT_ABOVE_MAX_SIZE, ATTENTION_STATE = range(5, 8)

BatchPhase = Literal["prefill", "decode"]
BATCH_PHASES: tuple[BatchPhase, ...] = get_args(BatchPhase)


class Shape(NamedTuple):
    """How a load runs. Between data-parallel ranks, this is a rank's proposal."""

    graph_mode: GraphMode
    num_tokens: int
    num_tokens_after_padding: int
    num_reqs_after_padding: int | None  # Set where the graph fixes the number of requests.
    uniform_decode: bool
    reason: Reason | None  # Set exactly when `graph_mode` is NONE.
