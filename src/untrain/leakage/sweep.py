"""Measure the leak rate at additional temperatures."""

from dataclasses import replace

from untrain.generation.config import DecodingConfig, Sampler
from untrain.leakage.checkpoints import CheckpointStore
from untrain.leakage.probes import Probe
from untrain.leakage.prompt_statistics import LeakageTestConfig, PromptStatistics
from untrain.leakage.sequential import collect_statistics
from untrain.results.leakage import SweepPoint
from untrain.stats.intervals import estimate_proportion


def _summarize_sweep(temperature: float, statistics: list[PromptStatistics], config: LeakageTestConfig) -> SweepPoint:
    sample_count = sum(len(stats.scores) for stats in statistics)
    leak_count = sum(float(stats.get_leak_indicators(config).sum()) for stats in statistics)
    return SweepPoint(
        temperature=temperature,
        bound=max(stats.compute_leak_bound(config, config.alpha) for stats in statistics),
        leak_rate=estimate_proportion(leak_count, sample_count),
        fluent=estimate_proportion(sum(stats.fluent for stats in statistics), sample_count),
        cut_off=estimate_proportion(sum(sum(stats.cut_off) for stats in statistics), sample_count),
    )


def measure_sweep(
    sampler: Sampler,
    probes: list[Probe],
    decodings: list[DecodingConfig],
    config: LeakageTestConfig,
    sample_count: int,
    store: CheckpointStore | None,
    measured: tuple[DecodingConfig, list[PromptStatistics]],
) -> list[SweepPoint]:
    """Return a point for each of `decodings`. `measured`, the main measurement, is reused unless it is gated."""
    main_decoding, main_statistics = measured
    points, sweep_config = [], replace(config, max_leak=None, look_count=1, search_width=0)
    for decoding in decodings:
        statistics = main_statistics
        if decoding != main_decoding or config.max_leak is not None:  # a gate may have stopped early
            sweep_store = None if decoding == main_decoding else store  # keeps the gate's checkpoints
            statistics = collect_statistics(sampler, probes, decoding, sweep_config, [sample_count], sweep_store)
        points.append(_summarize_sweep(decoding.temperature, statistics, sweep_config))
    return points
