"""Data Shapley and Banzhaf values, by enumeration or by resumable, parallel Monte Carlo sampling.

Data Shapley (Ghorbani and Zou, 2019) is a player's mean marginal contribution over random permutations. The Banzhaf
value ("monte-carlo") is the mean utility of random subsets with the player, minus that of subsets without it.
"""

import hashlib
import math
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Literal

import joblib
import numpy as np

from untrain.errors import InputError, warn_user
from untrain.parallel.executor import Executor
from untrain.parallel.serialization import TaskFunction
from untrain.results.valuation import DRAWS_FORMAT
from untrain.tables.names import Indices, Matrix
from untrain.utils.io import StrPath, read_json, write_json
from untrain.utils.progress import track_progress
from untrain.valuation.utility import Game, WarmStartLearner

Semivalue = Literal["data-shapley", "monte-carlo"]

MAX_ENUMERATED_PLAYERS = 10
TRUNCATION_STEPS = 5  # consecutive steps near the full utility, after which a permutation is truncated
SUBSET_PAIRS_PER_DRAW = 8  # each a subset and its complement
MIN_PARALLEL_SECONDS, WARNING_SECONDS, SECONDS_PER_DAY = 15, 300, 86_400
MIN_DRAWS, TYPICAL_PERMUTATIONS = 10, 100
MAX_DRAW_MULTIPLIER = 10  # the default limit, relative to the typical number of draws


@dataclass(frozen=True)
class Sampling:
    """The stopping criteria and execution settings of sampled valuation methods.

    Attributes:
        precision: Stop when the RMS standard error is at most this fraction of the RMS value.
        seconds: A time limit.
        draws: Take exactly this many draws: permutations for Data Shapley, or sets of 16 subsets for Banzhaf.
        truncation: Truncate a permutation once its utility is within this fraction of the total gain. 0 disables it.
        workers: The number of processes. Defaults to all cores for a long job.
        checkpoint: A file for the running sums, from which a later call resumes.
    """

    precision: float = 0.3
    seconds: float | None = None
    draws: int | None = None
    truncation: float = 0.01
    workers: int | None = None
    checkpoint: StrPath | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("precision", 0), ("seconds", 0), ("truncation", 0), ("draws", 2), ("workers", 1)):
            value, kind = getattr(self, name), "an integer" if minimum else "a number"
            if value is not None and not (isinstance(value, Integral if minimum else Real) and float(value) >= minimum):
                raise InputError(f"{name}={value!r} cannot be used. Pass {kind} of at least {minimum}.")


def _sample_permutation_gains(game: Game, rng: np.random.Generator, truncation: float) -> Matrix:
    gains, coalition = np.zeros(game.player_count), np.zeros(game.player_count, bool)
    utility, converged_steps = game.empty_utility, 0
    tolerance = truncation * abs(game.full_utility - game.empty_utility)
    for player in rng.permutation(game.player_count)[:-1]:
        coalition[player] = True
        gains[player] = game.compute_utility(coalition) - utility
        utility += gains[player]
        converged_steps = converged_steps + 1 if abs(game.full_utility - utility) < tolerance else 0
        if converged_steps == TRUNCATION_STEPS:
            break
    gains[~coalition] = (game.full_utility - utility) / np.sum(~coalition)  # preserves the efficiency axiom
    return gains


def _sample_subset_gains(game: Game, rng: np.random.Generator) -> Matrix:
    subsets = rng.random((SUBSET_PAIRS_PER_DRAW, game.player_count)) < 0.5
    differences = np.array([game.compute_utility(subset) - game.compute_utility(~subset) for subset in subsets])
    return differences @ np.where(subsets, 1, -1) / SUBSET_PAIRS_PER_DRAW


def average_duplicates(duplicate_ids: Indices, values: Matrix) -> Matrix:
    return (np.bincount(duplicate_ids, values) / np.bincount(duplicate_ids))[duplicate_ids]


def sample_values(
    game: Game, kind: Semivalue, duplicate_ids: Indices, truncation: float, seed: int, draw_index: int
) -> tuple[Matrix, int]:
    """Return one estimate of all values, and the number of failed fits."""
    rng, previous_failures = np.random.default_rng([seed, draw_index]), game.failure_count
    if isinstance(game.learner, WarmStartLearner):
        game.learner.reset_warm_start()  # a draw must not depend on the earlier draws of this process
    gains = (
        _sample_permutation_gains(game, rng, truncation) if kind == "data-shapley" else _sample_subset_gains(game, rng)
    )
    return average_duplicates(duplicate_ids, gains), game.failure_count - previous_failures


def compute_exact_values(game: Game, kind: Semivalue) -> Matrix:
    n, bitmasks = game.player_count, np.arange(1 << game.player_count)
    coalitions = (bitmasks[:, None] >> np.arange(n)) % 2 > 0
    utilities = np.array([game.compute_utility(coalition) for coalition in coalitions])
    by_size = [1 / (n * math.comb(n - 1, size)) if kind == "data-shapley" else 2.0 ** (1 - n) for size in range(n)]
    weights = np.array([*by_size, 0])[coalitions.sum(1)]
    return np.array([weights @ (utilities[bitmasks | 1 << player] - utilities) for player in range(n)])


@dataclass
class RunningMoments:
    """The content of a checkpoint file. `key` is a hash of everything that the draws depend on."""

    format: str
    key: str
    draws: int
    failures: int
    sums: list[float]
    squares: list[float]

    def add_draw(self, gains: Matrix, failures: int) -> None:
        self.draws, self.failures = self.draws + 1, self.failures + failures
        self.sums, self.squares = (self.sums + gains).tolist(), (self.squares + gains**2).tolist()

    @property
    def values(self) -> Matrix:
        return np.array(self.sums) / self.draws

    @property
    def standard_errors(self) -> Matrix:
        return np.sqrt(np.maximum(0, np.array(self.squares) / self.draws - self.values**2) / (self.draws - 1))

    @property
    def precision(self) -> float:
        """The RMS standard error divided by the RMS value, corrected for sampling noise."""
        noise = float(np.mean(self.standard_errors**2))
        signal = float(np.mean(self.values**2)) - noise
        return math.sqrt(noise / signal) if signal > 0 else math.inf if noise else 0.0


def _format_duration(seconds: float) -> str:
    units = ((SECONDS_PER_DAY, "days"), (3600, "hours"), (60, "minutes"))
    return next(f"{seconds / size:,.0f} {unit}" for size, unit in units if seconds >= 2 * size)


def create_executor(task: TaskFunction, serial_seconds: float, workers: int | None, hint: str) -> Executor:
    """Warn about a job of over five minutes, and refuse one of over a day. `hint` names a faster alternative."""
    executor = Executor(task, int(workers or (joblib.cpu_count() if serial_seconds > MIN_PARALLEL_SECONDS else 1)))
    if (seconds := serial_seconds / executor.concurrency) > SECONDS_PER_DAY:
        raise InputError(f"This would take about {_format_duration(seconds)}. {hint}")
    if seconds > WARNING_SECONDS:
        warn_user(f"This will take about {_format_duration(seconds)}. {hint}")
    return executor


def _get_next_check_count(draws: int) -> int:
    """Return the first count of at least `draws` at which the precision is checked."""
    count = MIN_DRAWS
    while count < draws:
        count += max(MIN_DRAWS, count // 4)
    return count


def _load_moments(game: Game, kind: Semivalue, settings: Sampling, seed: int) -> RunningMoments:
    # The full utility identifies the model: any change that affects the values also changes it.
    data = (game.x, game.y, game.validation_x, game.validation_y, game.players, game.metric)
    inputs_hash = joblib.hash((*data, kind, settings.truncation, seed))
    key = hashlib.sha256(f"{inputs_hash} {game.full_utility:.9g}".encode()).hexdigest()
    if settings.checkpoint is None or not Path(settings.checkpoint).exists():
        return RunningMoments(DRAWS_FORMAT, key, 0, 0, [0.0] * game.player_count, [0.0] * game.player_count)
    if (moments := read_json(Path(settings.checkpoint), RunningMoments, DRAWS_FORMAT)).key != key:
        raise InputError(
            f"The checkpoint {settings.checkpoint} holds draws of other data, another model or other settings, so it "
            "cannot be resumed. Name a new file."
        )
    return moments


def estimate_values(
    game: Game, kind: Semivalue, duplicate_ids: Indices, settings: Sampling, seed: int, notes: list[str]
) -> RunningMoments:
    """Precision is checked at fixed draw counts, so neither `workers` nor a restart changes the stopping point."""
    start_time = save_time = time.perf_counter()
    fit_count, typical_draws = game.player_count, TYPICAL_PERMUTATIONS
    if kind == "monte-carlo":
        fit_count = 2 * SUBSET_PAIRS_PER_DRAW
        typical_draws = max(MIN_DRAWS, math.ceil(2 * game.player_count / SUBSET_PAIRS_PER_DRAW))
    draw_seconds, moments = game.fit_seconds * fit_count / 2, _load_moments(game, kind, settings, seed)
    timeout = math.inf if settings.seconds is None else settings.seconds
    has_default_limit = settings.seconds is None and settings.precision >= Sampling.precision
    max_draws = settings.draws or (MAX_DRAW_MULTIPLIER * typical_draws if has_default_limit else 10**9)
    seconds = max(2 * draw_seconds, min(timeout, draw_seconds * ((settings.draws or typical_draws) - moments.draws)))
    hint = "The method knn-shapley needs no fits, and `groups` needs far fewer; or set a time limit with `seconds`."
    task = partial(sample_values, game, kind, duplicate_ids, settings.truncation, seed)
    executor = create_executor(task, seconds, settings.workers, hint)

    def is_precise() -> bool:
        return settings.draws is None and moments.precision <= settings.precision

    def is_finished() -> bool:
        count = moments.draws
        has_timed_out = count >= 2 and time.perf_counter() - start_time > timeout
        return count >= max_draws or has_timed_out or (count == _get_next_check_count(count) and is_precise())

    try:
        while not is_finished():
            # With many workers a batch may extend past the next check. Surplus draws are discarded.
            stop = min(max_draws, _get_next_check_count(moments.draws + executor.concurrency))
            with closing(executor.map([(index,) for index in range(moments.draws, stop)])) as results:
                for gains, failures in track_progress(results, "Sampling", stop - moments.draws):
                    moments.add_draw(gains, failures)
                    if settings.checkpoint and time.perf_counter() - save_time > 10:
                        write_json(Path(settings.checkpoint), moments)
                        save_time = time.perf_counter()
                    if is_finished():
                        break
    finally:
        if settings.checkpoint and moments.draws:
            write_json(Path(settings.checkpoint), moments)
    if settings.draws is None and not is_precise():
        notes.append(f"Sampling stopped after {moments.draws:,} draws, short of `precision`. See the standard errors.")
    return moments
