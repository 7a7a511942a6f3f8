"""Times one row: ours and its peers, interleaved, once their results agree."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

ROUNDS = 9
ROUND_SECONDS = 0.08
# Thread pools spin for a while after their last task, and would slow whoever comes next.
PAUSE_SECONDS = 0.1
HEADINGS = ("Work", "Ours", "Fastest peer", "Its time", "Ratio (range)", "Goal", "First call", "Memory")


@dataclasses.dataclass
class Row:
    name: str
    ours: Callable[..., Any]
    args: tuple[Any, ...]
    peers: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    check: Any = None  # raises unless our result and a peer's agree
    goal: float | None = None
    traceable: bool = True  # whether `jax.jit` takes `ours`, and so can say what memory it needs

    def run(self) -> Any:
        return jax.block_until_ready(self.ours(*self.args))

    def memory(self) -> int:
        """The compiled program's peak beyond its inputs: its scratch space and its results."""
        jitted = self.ours if hasattr(self.ours, "lower") else jax.jit(self.ours)
        sizes = jitted.lower(*self.args).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def measure(row: Row) -> list[str]:
    first_call, result = timed(row.run)
    for peer in row.peers.values():
        row.check(result, peer())
    del result
    contenders = {"ours": row.run, **row.peers}
    calls = {name: max(1, int(ROUND_SECONDS / timed(run)[0])) for name, run in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            time.sleep(PAUSE_SECONDS)
            seconds[name].append(np.median([timed(run)[0] for _ in range(calls[name])]))

    against = ["", "", "", ""]
    if row.peers:
        fastest = min(row.peers, key=lambda name: np.median(seconds[name]))
        ratios = np.divide(seconds[fastest], seconds["ours"])
        is_met = row.goal is None or np.median(ratios) >= row.goal
        goal = "" if row.goal is None else f"{row.goal:g}×" + ("" if is_met else ", **missed**")
        against = [fastest, duration(seconds[fastest]), spread(ratios), goal]
    memory = megabytes(row.memory()) if row.traceable else ""
    return [row.name, duration(seconds["ours"]), *against, f"{first_call:.1f} s", memory]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def duration(samples: list[float]) -> str:
    seconds = np.median(samples)
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f}× ({ratios.min():.1f}–{ratios.max():.1f})"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
