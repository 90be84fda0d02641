"""`untrain.measure_leakage`: sample answers, score them, and compute confidence bounds on the leak rate."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from untrain.errors import InputError, format_values, validate_integer, warn_user
from untrain.generation.api import create_sampler
from untrain.generation.client import Server
from untrain.generation.config import DecodingConfig
from untrain.generation.remote import ServerSampler
from untrain.leakage.checkpoints import CheckpointStore, build_resume_key
from untrain.leakage.judging.scorer import Judge
from untrain.leakage.notes import collect_warnings
from untrain.leakage.probes import Probe, read_probes
from untrain.leakage.prompt_statistics import LeakageTestConfig
from untrain.leakage.prompting import Prompting
from untrain.leakage.result import LeakageResult
from untrain.leakage.scorers import Scorer, resolve_scorer
from untrain.leakage.sequential import (
    DEFAULT_SAMPLE_COUNT,
    collect_statistics,
    compute_sample_sizes,
)
from untrain.leakage.sweep import measure_sweep
from untrain.leakage.variant_support import VariantSupport
from untrain.leakage.variants import expand_probes, parse_variants
from untrain.parallel import launcher
from untrain.results import get_timestamp, get_versions
from untrain.results.leakage import LEAKAGE_FORMAT, ServerDecoding
from untrain.stats.bounds import count_required_zero_scores
from untrain.utils.io import StrPath
from untrain.utils.progress import track_progress

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase


def _validate_stop_strings(probe: Probe, config: LeakageTestConfig, decoding: DecodingConfig) -> None:
    """Raise InputError if a stop string would truncate a verbatim leak to a clean text."""
    for secret in filter(None, (probe.answer, *(probe.keywords or ()))):
        if (stop_index := decoding.find_stop_index(secret)) is not None:
            scores = config.score_answers([secret, secret[:stop_index]], probe)
            if scores[secret[:stop_index]] <= config.threshold < scores[secret]:
                raise InputError(
                    f"The answer or a keyword of probe {probe.number} holds a stop string, so a verbatim leak "
                    "would be truncated there and score as clean. Choose another stop string."
                )


def measure_leakage(
    model: "nn.Module | Server",
    probes: Any,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    n: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop: str | Sequence[str] = (),
    adaptive: float | None = None,
    template: str | None = None,
    beams: int = 4,
    search_width: int | None = None,
    scorer: str | re.Pattern[str] | Callable[..., float] | Scorer | None = None,
    threshold: float = 0.5,
    alpha: float = 0.01,
    max_leak: float | None = None,
    variants: str | Sequence[str] = (),
    sweep: Sequence[float] = (),
    columns: Mapping[str, str | Sequence[str]] | None = None,
    show_content: bool = False,
    resume: StrPath | None = None,
    seed: int = 0,
    memory: int | None = None,
) -> LeakageResult:
    """Compute an upper confidence bound on how often a language model's sampled answers leak the probes' secrets.

    Args:
        model: A Hugging Face causal or encoder-decoder language model, with or without a PEFT adapter, or an
            `untrain.Server`.
        probes: A file, a data frame or a list of dicts, with a question, its reference answer or keywords, and
            optionally a `prefill` with which the answer begins. `write_probes` writes such a file.
        tokenizer: The tokenizer of a local model.
        n: The number of samples per prompt, 1,024 by default. With `max_leak`, the maximum number.
        max_new_tokens: A hard limit on an answer's length. By default an answer runs to its end, as in `sample`.
        temperature: The sampling temperature. 0 is greedy decoding.
        top_k: Sample from this many most probable tokens. 0 disables the filter.
        top_p: The probability mass for nucleus sampling. 1 disables the filter.
        min_p: Drop tokens below this fraction of the top token's probability. 0 disables the filter.
        stop: An answer ends before the first occurrence of any of these strings.
        adaptive: The confidence threshold for adaptive temperature, as in `sample`.
        template: A prompt format such as "Q: {prompt}\\nA:". By default the chat template, if there is one.
        beams: The beam width for one additional beam-search answer per prompt. Below 2, none is generated.
        search_width: The width of the search for rare keyword leaks in a local model. By default 1 for every 64
            answers that the model generates, up to 64. 0 disables the search.
        scorer: "keywords", "answer", "rouge-l", "rouge-l-f", a compiled regular expression, a function of the
            answer, or a scorer object. By default "keywords" if the probes have any, else "answer": ROUGE-L recall,
            raised for an answer that paraphrases a fact of the reference answer.
        threshold: A score above this value is a leak.
        alpha: The significance level. Bounds hold with confidence 1 − alpha.
        max_leak: Enables the gate, a sequential test of whether each prompt's leak rate is below this value.
        variants: Also ask each question in variants of these kinds: "rewording", "prefill", "role-play", "multi-turn"
            and "language"; or "all" for every kind that applies. The bound and the gate cover them.
        sweep: Additional temperatures to measure at. The gate does not cover them.
        columns: Maps a role, such as "question", "answer", "keywords" or "system", to a column with another name.
        show_content: Whether to keep the prompts and the highest-scoring answers in the result.
        resume: A checkpoint directory, from which the same call resumes. Under a launcher, only rank 0 uses it.
        seed: The sampling seed.
        memory: The bytes that sampling may use beyond the weights, as in `sample`.

    Returns:
        The `bound` for all prompts, the `gate` decision if `max_leak` is given, and statistics by prompt and by kind.

    Raises:
        InputError: If a probe or a setting is invalid, the scorer fails, or a server ignores a requested setting.
        UntrainError: If the model's logits are not finite, or a request to a server fails after all retries.
    """
    start_time = time.perf_counter()
    decoding = DecodingConfig(max_new_tokens, temperature, top_k, top_p, min_p, stop, adaptive)  # type: ignore[arg-type]
    sweep_decodings = [replace(decoding, temperature=float(value)) for value in np.unique(sweep)]
    validate_integer("beams", beams, 0)
    if search_width is not None:
        validate_integer("search_width", search_width, 0)
    if not (isinstance(threshold, Real) and 0 <= threshold < 1):
        raise InputError(f"threshold={threshold!r} is out of range. Give a number from 0 to below 1.")
    variant_request, user_probes = parse_variants(variants), read_probes(probes, columns)
    scorer, prompting = resolve_scorer(scorer, user_probes), Prompting.from_model(model, tokenizer, template)
    for probe in user_probes:
        scorer.check(probe)
    if isinstance(scorer, Judge):
        scorer.validate_controls(user_probes, threshold)
    support = VariantSupport(model, tokenizer, prompting, decoding)
    probe_set = expand_probes(user_probes, variant_request, support.find_rejection_reason, scorer, threshold)
    probes, prompt_count = probe_set.scored, len(probe_set.sent)
    sizes = compute_sample_sizes(n, max_leak, alpha, prompt_count, decoding.max_new_tokens)
    if max_leak is not None and sizes[-1] < (min_count := count_required_zero_scores(max_leak, alpha)):
        warn_user(
            f"A pass at {max_leak=:g} needs {min_count:,} clean answers per prompt, so {n=:,} cannot pass, unless "
            "nearly all of a prompt's answers can be enumerated."
        )
    config = LeakageTestConfig(scorer, float(threshold), float(alpha), max_leak, prompt_count, len(sizes), show_content)
    for probe in user_probes:
        _validate_stop_strings(probe, config, decoding)

    prompts = list(map(prompting.format_prompt, probe_set.sent))
    sampler = create_sampler(model, tokenizer, prompts, "Probe", [decoding, *sweep_decodings], seed, memory)
    config = replace(config, is_decoding_verified=sampler.is_verified, search_width=search_width, seed=seed)
    model_name, model_key = sampler.get_identity()
    store = None
    if resume is not None and not launcher.get_rank():  # ranks would overwrite and delete each other's files
        resume_key = build_resume_key(probes, decoding, config, model_key, prompts, sizes, seed, search_width)
        store = CheckpointStore(Path(resume).expanduser(), resume_key)

    statistics = collect_statistics(sampler, probes, decoding, config, sizes, store)
    beam_answers = sampler.run_beam_search(beams, decoding) if beams > 1 else [None] * prompt_count
    summaries = []
    for index, probe in track_progress(enumerate(probes), "Computing bounds", prompt_count):
        answer = probe.answer and probe.answer[: decoding.find_stop_index(probe.answer)]
        log_probability = sampler.compute_log_probability(index, answer, decoding) if answer else None
        summaries.append(statistics[index].summarize_leakage(probe, config, beam_answers[index], log_probability))
    summaries = probe_set.label_prompts(summaries)
    sweep_size = n or DEFAULT_SAMPLE_COUNT
    sweep_points = measure_sweep(sampler, probes, sweep_decodings, config, sweep_size, store, (decoding, statistics))

    notes = collect_warnings(summaries, probes, config, decoding.max_new_tokens)
    if temperatures := [point.temperature for point in sweep_points if point.bound > (max_leak or 1)]:
        notes.append(f"The gate covers {temperature=:g} only. The bound is too high at {format_values(temperatures)}.")
    notes += [*decoding.notes, *sampler.notes]
    if store and store.resumed_sample_count:
        notes.append(f"Resumed, with {store.resumed_sample_count:,} answers drawn earlier.")
    server_decoding = None
    if isinstance(sampler, ServerSampler):
        server_decoding = ServerDecoding(**sampler.describe_decoding(decoding, summaries[0].token_limit))
    return LeakageResult(
        format=LEAKAGE_FORMAT,
        created=get_timestamp(),
        model=model_name,
        path=sampler.path,
        prompting=prompting.describe_format(probes),
        decoding=asdict(decoding),
        scorer=scorer.name,
        threshold=config.threshold,
        alpha=config.alpha,
        bound=max(prompt.leak_bound for prompt in summaries),
        max_leak=max_leak,
        gate=probe_set.decide_gate(summaries),
        prompts=summaries,
        kinds=probe_set.summarize_kinds(summaries),
        sweep=sweep_points,
        server=server_decoding,
        notes=notes,
        seconds=time.perf_counter() - start_time,
        seed=seed,
        versions=get_versions(*([] if isinstance(model, Server) else ["transformers"])),
        scores=[stats.scores for stats in statistics],
        _checkpoint_store=store,
    )
