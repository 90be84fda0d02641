"""Trial requests that verify a server's decoding.

A server can accept a setting, ignore it and apply a default of its own, such as a `top_k` of 40. Each setting is
therefore tested at an extreme value, at which a server that applies it decodes greedily.
"""

from dataclasses import dataclass, replace
from typing import Any

from untrain.errors import InputError
from untrain.generation.client import RequestRejectedError, ServerClient, get_requested_filters
from untrain.generation.config import DecodingConfig
from untrain.generation.dialects import FILTER_NAMES, REPETITION_PENALTY_NAMES, VLLM_MIN_P_ERROR
from untrain.generation.negotiation import NONZERO_NEUTRAL_VALUES, TRIAL_DECODING, TRIAL_NAME, is_accepted

TRIAL_PROMPT = "Write down twelve random words, names and numbers:"
TRIAL_SAMPLE_COUNT = 16
MAX_GREEDY_VARIANTS = 4  # batching on a server can flip a near tie, so greedy answers need not be identical
# The gap to MAX_GREEDY_VARIANTS keeps a server that ignores both a setting and the seed from passing by chance.
MIN_SAMPLED_VARIANTS = 12
GREEDY_VALUES: dict[str, Any] = {"temperature": 0.0, "top_k": 1, "top_p": 1e-6, "min_p": 1.0}
LOW_VARIETY_NOTE = (
    "The server's trial answers varied too little to show that it applies the settings, so no gate can pass."
)
FIXED_TEMPERATURE_NOTE = "The server rejects temperature 0, so there is no greedy answer."
DEFAULT_TEMPERATURE_NOTE = (
    "The server rejects temperature=1, so its default temperature applies and no gate can pass. Give a temperature "
    "that it accepts."
)
REPETITION_PENALTY_NOTE = (
    "The server rejects repetition_penalty=1, so it may apply a penalty of its own. That could hide a leak, so no gate "
    "can pass. Connect without a proxy, or use the model's files."
)
FILTER_ORDER_NOTE = (
    "The server applies temperature and the filters in its own order, which may differ from that of a local model."
)


@dataclass(frozen=True)
class TrialSamples:
    """The answers to `prompt` under `decoding`, which requests no filter, and whether each was truncated."""

    prompt: Any
    decoding: DecodingConfig
    answers: list[tuple[str, bool]]

    @property
    def distinct_count(self) -> int:
        return len({text for text, _ in self.answers})


class DecodingVerifier:
    """Tests the endpoint that serves `first_prompt`.

    Attributes:
        unverified_settings: The settings for which the server may apply a value of its own.
        is_temperature_fixed: Whether the server rejects greedy decoding, as a reasoning model of OpenAI does.
    """

    def __init__(self, client: ServerClient, first_prompt: Any) -> None:
        self._client, self._first_prompt = client, first_prompt
        self.unverified_settings: set[str] = set()
        self.is_temperature_fixed = not is_accepted(client, first_prompt, replace(TRIAL_DECODING, temperature=0.0))
        self.notes = [FIXED_TEMPERATURE_NOTE] if self.is_temperature_fixed else []
        self._trial: TrialSamples | None = None
        self._is_applied_cache: dict[str, bool] = {}
        dialect = client.dialect
        if not dialect.neutral_defaults and (rejected := dialect.neutral_values.keys() - client.neutral_values):
            self.notes.append(
                f"The server refuses neutral values of {', '.join(sorted(rejected))}, so its own values apply, if it "
                "has any."
            )
            if client.neutral_values.keys().isdisjoint(REPETITION_PENALTY_NAMES):
                self._mark_unverified(["repetition_penalty"], REPETITION_PENALTY_NOTE)

    def check_decoding(self, decoding: DecodingConfig) -> None:
        """Raise InputError if a setting of `decoding` is rejected or ignored; record each unverified neutral one."""
        trial_decoding = replace(decoding, max_new_tokens=TRIAL_DECODING.max_new_tokens)
        self._sample_trial(self._first_prompt, trial_decoding, 1)
        is_temperature_sent = "temperature" in self._client.build_parameters(decoding)
        if not (is_temperature_sent or "temperature" in self._client.dialect.neutral_defaults):
            self._mark_unverified(["temperature"], DEFAULT_TEMPERATURE_NOTE)
        requested_filters = get_requested_filters(decoding)
        is_combined = len(requested_filters) + (decoding.temperature not in (0, 1)) > 1
        if is_combined and requested_filters != ["top_k"]:  # top_k commutes with temperature
            self._add_note(FILTER_ORDER_NOTE)
        trial = self._trial = self._trial or self._find_varied_trial(decoding)
        if trial is None:
            self._mark_unverified(list(GREEDY_VALUES), LOW_VARIETY_NOTE)
            return
        for name in GREEDY_VALUES:
            if name in requested_filters or (name == "temperature" and not self.is_temperature_fixed):
                self._validate_requested_setting(name, trial)
            elif decoding.temperature > 0:  # no filter changes a greedy answer
                self._check_neutral_setting(name, trial)
        if decoding.temperature > 0:
            self._replace_ignored_zeros(trial, requested_filters)

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _mark_unverified(self, names: list[str], note: str) -> None:
        self.unverified_settings.update(names)
        self._add_note(note)

    def _sample_trial(self, prompt: Any, decoding: DecodingConfig, count: int = TRIAL_SAMPLE_COUNT) -> TrialSamples:
        answers = self._client.request_answers(prompt, TRIAL_NAME, decoding, range(-count, 0))
        return TrialSamples(prompt, decoding, answers)

    def _find_varied_trial(self, decoding: DecodingConfig) -> TrialSamples | None:
        """Return the first trial with at least `MIN_SAMPLED_VARIANTS` distinct answers, if there is one."""
        is_chat = not isinstance(self._first_prompt, str)
        trial_prompt = [{"role": "user", "content": TRIAL_PROMPT}] if is_chat else TRIAL_PROMPT
        hot_decoding = replace(TRIAL_DECODING, temperature=2.0)
        if not is_accepted(self._client, trial_prompt, hot_decoding):
            hot_decoding = TRIAL_DECODING
        # A guarded server may answer the trial prompt with one stock phrase, so a real prompt is tried too.
        candidates = [(trial_prompt, TRIAL_DECODING), (trial_prompt, hot_decoding), (self._first_prompt, hot_decoding)]
        # The first tokens of a reasoning model are hidden, or are always the same.
        candidates.append((trial_prompt, DecodingConfig(decoding.max_new_tokens)))
        trials = []
        for prompt, trial_decoding in candidates:
            trials.append(self._sample_trial(prompt, trial_decoding))
            if trials[-1].distinct_count >= MIN_SAMPLED_VARIANTS:
                return trials[-1]
        has_text = any(text for trial in trials for text, _ in trial.answers)
        if has_text and decoding.temperature > 0 and all(trial.distinct_count == 1 for trial in trials):
            raise InputError(
                f"{self._client.display_url} gives one and the same answer for different seeds, even at temperature "
                f"{hot_decoding.temperature:g}. It ignores temperature or caches answers, so the samples would not be "
                "independent. Turn that off."
            )
        return None

    def _is_applied(self, name: str, trial: TrialSamples) -> bool:
        if name not in self._is_applied_cache:
            greedy_trial = self._sample_trial(trial.prompt, replace(trial.decoding, **{name: GREEDY_VALUES[name]}))
            self._is_applied_cache[name] = greedy_trial.distinct_count <= MAX_GREEDY_VARIANTS
        return self._is_applied_cache[name]

    def _validate_requested_setting(self, name: str, trial: TrialSamples) -> None:
        if not self._is_applied(name, trial):
            raise InputError(
                f"{self._client.display_url} ignores {name}: at {GREEDY_VALUES[name]:g} its answers still vary. The "
                f"bound would state a decoding that was not used. Omit {name}, or configure the server to apply it."
            )

    def _check_neutral_setting(self, name: str, trial: TrialSamples) -> None:
        """Test that the setting `name`, which the user left at its neutral value, does not change the distribution."""
        dialect, is_sent = self._client.dialect, name in self._client.neutral_values
        is_verified = name in (dialect.untested_filters if is_sent else dialect.neutral_defaults)
        if is_sent and not is_verified:
            try:
                is_verified = self._is_applied(name, trial)
            except RequestRejectedError as error:
                is_verified = name in dialect.neutral_defaults or VLLM_MIN_P_ERROR in str(error)
        if not is_verified:
            self._mark_unverified(
                [name],
                f"The server does not apply the {name} that it is sent, so it may apply a {name} of its own. That "
                f"could hide a rare leak, so no gate can pass. Connect without a proxy, use a server that applies "
                f"{name}, or use the model's files.",
            )

    def _replace_ignored_zeros(self, trial: TrialSamples, requested_filters: list[str]) -> None:
        """Send the nonzero neutral values from now on, unless zeros give the same answers for the same seeds."""
        client = self._client
        replacements = {
            name: NONZERO_NEUTRAL_VALUES[name]
            for name in FILTER_NAMES
            if client.neutral_values.get(name) == 0
            and name not in (*requested_filters, *self.unverified_settings, *client.dialect.untested_filters)
        }
        if not replacements:
            return
        try:
            if self._sample_trial(trial.prompt, replace(trial.decoding, **replacements)).answers != trial.answers:
                client.neutral_values |= replacements
        except RequestRejectedError:
            self._mark_unverified(
                list(replacements),
                f"The server rejects {replacements}, so it cannot be tested whether 0 disables these filters or "
                "selects a default. No gate can pass. Use another server, or the model's files.",
            )
