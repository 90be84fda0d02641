"""The environment variables of a launcher such as `accelerate launch` or torchrun. This module needs no torch."""

import os

from untrain.errors import InputError, UntrainError

UNSUPPORTED_FEATURES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism_config",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params",
}


class LostContactError(UntrainError):
    """The other ranks did not respond, so this error may not have reached them."""


def _is_flag_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _read_launcher_variable(name: str, default: int) -> int:
    """A cluster may set WORLD_SIZE for a whole machine. Only a launcher sets LOCAL_RANK."""
    return int(os.environ.get(name, default)) if "LOCAL_RANK" in os.environ else default


def get_world_size() -> int:
    return _read_launcher_variable("WORLD_SIZE", 1)


def get_local_world_size() -> int:
    return _read_launcher_variable("LOCAL_WORLD_SIZE", 1)


def get_rank() -> int:
    return _read_launcher_variable("RANK", 0)


def get_local_rank() -> int:
    return _read_launcher_variable("LOCAL_RANK", 0)


def is_fsdp_requested() -> bool:
    return _is_flag_set("ACCELERATE_USE_FSDP")


def validate_launch_config() -> None:
    if features := [feature for name, feature in UNSUPPORTED_FEATURES.items() if _is_flag_set(name)]:
        raise InputError(
            f"The launch asks for {' and '.join(features)}, which untrain does not support and would silently "
            "ignore. Launch with --multi_gpu, or with --use_fsdp and no offloading."
        )


def validate_single_process(operation: str, process_count: int) -> None:
    if process_count > 1:
        raise InputError(
            f"{operation} runs in one process, and {process_count} were launched: each would do all of the work, "
            "and write the same files. Run it on its own, with plain `python` or `untrain`."
        )
