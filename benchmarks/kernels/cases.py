"""What is measured."""

from dataclasses import dataclass, replace

VOCAB_SIZE = 131_072
BATCHES = (1, 8, 64, 256, 1024)
FEW_BATCHES = (1, 64, 256)
DRAFT_LENGTH = 4
LIMIT = 64
TREE = (-1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 4, 5, 7, 10, 10)  # Each node's parent.
_NODES = {
    "accept": DRAFT_LENGTH + 1,
    "block": DRAFT_LENGTH + 1,
    "match": len(TREE),
    "tree": len(TREE),
}


@dataclass(frozen=True)
class Case:
    """One step, with one setting of its filters, on one kind of row."""

    name: str
    step: str = "sample"  # A key of `steps.JAXSPEC`.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    rows: str = "real"
    batch: int = 1
    vocab_size: int = VOCAB_SIZE
    dtype: str = "bfloat16"
    rivals: bool = True  # Whether FlashInfer and the XLA recipes are timed too.
    backend: str = "auto"

    @property
    def nodes(self) -> int:
        """The rows of the target's logits for each request."""
        return _NODES.get(self.step, 1)

    @property
    def has_tokens(self) -> bool:
        """Whether the step takes drafts, or tokens to score."""
        return self.nodes > 1 or self.step == "score"

    @property
    def setting(self) -> tuple[float, int, float, float]:
        return self.temperature, self.top_k, self.top_p, self.min_p


TOP_P = Case("top-p", top_p=0.9)
TOP_K_TOP_P = Case("top-k + top-p", top_k=50, top_p=0.9)
NO_FILTER = Case("no filter")
ACCEPT_TOP_P = Case("accept_drafts, top-p", "accept", top_p=0.9)
OPERATIONS = (
    TOP_P,
    TOP_K_TOP_P,
    Case("accept_drafts", "accept"),
    ACCEPT_TOP_P,
    Case("mask_logits, top-k", "mask", top_k=50),
    Case("sorted_candidates", "candidates", top_k=50),
    NO_FILTER,
    Case("greedy", temperature=0.0),
    Case("min-p", min_p=0.05),
)
KINDS = ("real", "hot", "flat")
OTHER_SIZES = (32_000, 50_257, 151_936, 262_144)
OTHER_SHAPES = ({"dtype": "float32"}, *({"vocab_size": size} for size in OTHER_SIZES))
DECODING_SHAPE = {"dtype": "float32", "vocab_size": 151_936}  # What `generate` feeds the steps.
DECODING_CASES = (
    TOP_P,
    TOP_K_TOP_P,
    replace(TOP_P, name="top-p with log-probs", step="logprobs"),
    replace(TOP_P, name="token_logprobs, top-p", step="score"),
    replace(TOP_P, name="mask_logits, top-p", step="mask"),
    ACCEPT_TOP_P,
    replace(TOP_P, name="verify_block, top-p", step="block"),
    replace(TOP_P, name="verify_match, 16 nodes, top-p", step="match"),
    replace(TOP_P, name="verify_rejection, 16 nodes, top-p", step="tree"),
)
TWIN_CASES = (
    TOP_P,
    TOP_K_TOP_P,
    ACCEPT_TOP_P,
    replace(TOP_P, rows="flat"),
    replace(TOP_P, name="top-p, p = 0.1", rows="flat", top_p=0.1),
    replace(TOP_K_TOP_P, name="top-k + top-p, k = 50,000", rows="flat", top_k=50_000),
)
HARD_CASES = [
    replace(case, rows=rows)
    for case in (TOP_P, TOP_K_TOP_P)
    for rows in ("equal", "sorted", "sparse")
] + [
    replace(case, rows=rows)
    for rows in ("real", "flat")
    for case in (
        *(replace(TOP_P, top_p=p) for p in (0.1, 0.999)),
        *(replace(TOP_K_TOP_P, top_k=k) for k in (1000, 50_000)),
    )
]
LOGPROB_CASES = [
    replace(case, rows=rows) for rows in KINDS for case in (TOP_P, TOP_K_TOP_P, NO_FILTER)
]
CPU_CASES = [
    replace(TOP_P, name="CPU", rows=rows, batch=batch, **shape)
    for shape in ({}, DECODING_SHAPE)
    for rows in ("real", "flat")
    for batch in (1, 32)
]


def main(batches: tuple[int, ...]) -> list[Case]:
    return [
        replace(case, rows=rows, batch=batch)
        for batch in batches
        for rows in KINDS
        for case in OPERATIONS
        if case.step != "accept" or batch <= 256
    ]


def cliffs(batches: tuple[int, ...]) -> list[Case]:
    """The hard cases, and the usual settings on real rows that they are compared with."""
    cases = [*HARD_CASES, TOP_P, TOP_K_TOP_P]
    return [replace(case, batch=batch, rivals=False) for batch in batches for case in cases]


def logprobs(batches: tuple[int, ...]) -> list[Case]:
    return [
        replace(case, step=step, batch=batch, rivals=False)
        for batch in batches
        for case in LOGPROB_CASES
        for step in ("sample", "logprobs")
    ]


def shapes(_: tuple[int, ...]) -> list[Case]:
    """Other shapes at batch 256; and each size's bytes at the usual size, for comparison."""
    cases = [replace(case, batch=256, **change) for change in OTHER_SHAPES for case in OPERATIONS]
    return cases + [
        replace(case, batch=equal_batch(size), rivals=False)
        for size in OTHER_SIZES
        for case in OPERATIONS
    ]


def decoding(batches: tuple[int, ...]) -> list[Case]:
    return [
        replace(case, batch=batch, **DECODING_SHAPE)
        for batch in batches
        for case in DECODING_CASES
        if batch in FEW_BATCHES and (batch <= 64 or case.nodes < len(TREE))
    ]


def twins(batches: tuple[int, ...]) -> list[Case]:
    return [
        replace(case, batch=batch, backend="xla", **shape)
        for shape in ({}, DECODING_SHAPE)
        for batch in batches
        for case in TWIN_CASES
        if batch in FEW_BATCHES
    ]


def equal_batch(vocab_size: int) -> int:
    return round(256 * vocab_size / VOCAB_SIZE)


PARTS = {
    "main": main,
    "cliffs": cliffs,
    "logprobs": logprobs,
    "shapes": shapes,
    "decoding": decoding,
    "twins": twins,
}


def distinct(cases: list[Case]) -> list[Case]:
    """Each measurement once, in an order that lets neighbours share their inputs."""
    found = set(cases)
    once = [c for c in dict.fromkeys(cases) if c.rivals or replace(c, rivals=True) not in found]
    return sorted(once, key=lambda c: (c.vocab_size, c.dtype, c.batch, c.rows, c.nodes))
