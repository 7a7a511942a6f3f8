"""Times one row: ours and its peers, interleaved, once their results agree."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

ROUNDS = 7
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


def measure(row: Row) -> list[str]:
    def ours() -> Any:
        return jax.block_until_ready(row.ours(*row.args))

    first_call, result = _timed(ours)
    for peer in row.peers.values():
        row.check(result, peer())
    del result
    contenders = {"ours": ours, **row.peers}
    calls = {name: max(1, int(ROUND_SECONDS / _timed(run)[0])) for name, run in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            time.sleep(PAUSE_SECONDS)
            seconds[name].append(np.median([_timed(run)[0] for _ in range(calls[name])]))

    against = ["", "", "", ""]
    if row.peers:
        fastest = min(row.peers, key=lambda name: np.median(seconds[name]))
        ratios = np.divide(seconds[fastest], seconds["ours"])
        ratio = np.median(ratios)
        goal = "" if row.goal is None else f"{row.goal:g}×" + ("" if ratio >= row.goal else ", **missed**")
        against = [
            fastest,
            _duration(seconds[fastest]),
            f"{ratio:.2f}× ({ratios.min():.1f}–{ratios.max():.1f})",
            goal,
        ]
    return [row.name, _duration(seconds["ours"]), *against, f"{first_call:.1f} s", _memory(row)]


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def _duration(samples: list[float]) -> str:
    seconds = np.median(samples)
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _memory(row: Row) -> str:
    """The compiled program's peak beyond its inputs: its scratch space and its results."""
    if not row.traceable:
        return ""
    jitted = row.ours if hasattr(row.ours, "lower") else jax.jit(row.ours)
    sizes = jitted.lower(*row.args).compile().memory_analysis()
    return f"{(sizes.temp_size_in_bytes + sizes.output_size_in_bytes) / 1e6:,.1f} MB"
