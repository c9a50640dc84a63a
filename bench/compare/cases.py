"""What both sides time, for how long, and what the figures are held to."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "bench" / "models"
MODEL = "llama-3.1-8b"
WORKLOAD = ROOT / "bench" / "workloads" / "chat-1000.tsv"

# A peer that is this much slower than its reference figure makes the comparison unfair.
PEER_TOLERANCE = 1.05
REFERENCE_CARDS = ("H100 80GB HBM3", "H200")

KINDS = {
    "decode": ("steps", "Decode, {:,} at {:,} tokens"),
    "prefill": ("steps", "Prefill, {:,} tokens"),
    "chat": ("chat", "Chat workload, whole"),
    "attention": ("kernels", "Decode attention, {:,} at {:,}"),
    "prefill-attention": ("kernels", "Prefill attention, {:,}"),
    "top-k-top-p": ("kernels", "Top-k and top-p, batch of {}"),
    "top-p": ("kernels", "Top-p, batch of {}"),
}


@dataclass(frozen=True)
class Case:
    name: str  # as `lockstep bench --rows` or bench_kernels spells it
    target: float = 0  # the least that the peer's time over Lockstep's should be
    references: tuple[float, ...] = ()  # the peer's seconds on each of REFERENCE_CARDS

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def sizes(self) -> list[int]:
        return [int(size) for size in self.name.partition(":")[2].split("x") if size]

    @property
    def part(self) -> str:
        return KINDS[self.kind][0]

    @property
    def label(self) -> str:
        return KINDS[self.kind][1].format(*self.sizes)

    def reference(self, card: str) -> float | None:
        known = dict(zip(REFERENCE_CARDS, self.references, strict=False))
        return known.get(card.removeprefix("NVIDIA "))


def prefill_attention_flops(tokens: int) -> float:
    return 2.0 * tokens * tokens * 32 * 128


CASES = (
    Case("decode:1x256", 1.12, (6.01e-3, 4.92e-3)),
    Case("decode:1x32768", 1.10, (7.63e-3, 6.10e-3)),
    Case("decode:8x1024", 1.10, (6.67e-3, 5.42e-3)),
    Case("decode:32x1024", 1.04, (7.72e-3, 6.21e-3)),
    Case("decode:64x1024", 1.04, (9.24e-3, 7.37e-3)),
    Case("decode:256x1024", 1.0, (19.12e-3, 15.86e-3)),
    Case("prefill:512", 0.92, (12.1e-3, 11.8e-3)),
    Case("prefill:2048", 0.92, (48.8e-3, 49.3e-3)),
    Case("prefill:8192", 0.92, (215.7e-3, 222.3e-3)),
    Case("chat", 1.03, (19.1, 17.3)),
    Case("attention:1x32768", 1.0, (56e-6, 46e-6)),
    Case("attention:16x4096", 1.0, (97e-6, 75e-6)),
    Case("attention:64x1024", 1.0, (97e-6, 77e-6)),
    Case("attention:256x1024", 1.0, (355e-6, 266e-6)),
    Case(
        "prefill-attention:8192",
        0.8,
        (prefill_attention_flops(8192) / 557e12, prefill_attention_flops(8192) / 547e12),
    ),
    Case("top-k-top-p:1", 3.0, (354e-6, 330e-6)),
    Case("top-k-top-p:64", 3.0, (566e-6, 633e-6)),
    Case("top-k-top-p:256", 3.0, (1346e-6, 1198e-6)),
    Case("top-p:1", 1.0, (84e-6, 83e-6)),
    Case("top-p:64", 1.0, (182e-6, 164e-6)),
    Case("top-p:256", 1.0, (382e-6, 328e-6)),
)


@dataclass(frozen=True)
class Repeats:
    """A time is the median of `samples` runs, back to back, after a rest and `warm_up` more."""

    warm_up: int
    samples: int


REST_SECONDS = 0.7  # see coordinator/bench/rest.h


def kernel_calls(case: Case) -> int:
    """In one run. Prefill's runs are short, to end before the power limiter slows the GPU."""
    return 4 if case.kind == "prefill-attention" else 16


def repeats(case: Case) -> Repeats:
    """What `lockstep bench` and bench_kernels do. A GPU slows down under a long load, so the peer
    must repeat a case as often as they do."""
    if case.kind == "decode":
        # Lockstep starts one token past whole pages of 16, at least 3 steps before the timed ones,
        # which are centred on the context.
        return Repeats(3 + (case.sizes[1] - 15 - 3 - 1) % 16, 31)
    if case.kind == "prefill":
        return Repeats(1, min(max(2048 // case.sizes[0], 3), 15) | 1)
    return Repeats(2, 9)
