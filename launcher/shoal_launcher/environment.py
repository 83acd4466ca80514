"""Settings from environment variables, under the names that TGI gives them.

These names have no prefix, so a shell, a container runtime or Kubernetes may have set one for another purpose.
"""

import ipaddress
import re
import socket
from collections.abc import Collection, Mapping

from shoal_launcher import tgi
from shoal_launcher.flags import Word, Words, flag_name
from shoal_proto.settings import API_KEY_VARIABLES, Settings, TgiSettings

# shoal's settings that TGI has too. The rest are flags only.
_SHARED = """
    model_id revision tokenizer_config_path dtype quantize rope_scaling rope_factor trust_remote_code speculate
    max_concurrent_requests max_best_of max_stop_sequences max_top_n_tokens max_client_batch_size max_total_tokens
    max_input_tokens max_batch_prefill_tokens max_batch_total_tokens max_batch_size cuda_memory_fraction prefix_caching
    hostname port cors_allow_origin payload_limit disable_grammar_support graceful_termination_timeout
    json_output log_level master_addr master_port otlp_endpoint otlp_service_name kv_cache_dtype
"""
_NAMES = (*_SHARED.split(), *TgiSettings.__struct_fields__, *(flag.name for flag in tgi.FLAGS))
_VARIABLES = {name: name.upper() for name in _NAMES}
_SAGEMAKER_VARIABLES = {
    "model_id": "HF_MODEL_ID",
    "revision": "HF_MODEL_REVISION",
    "num_shard": "SM_NUM_GPUS",
    "quantize": "HF_MODEL_QUANTIZE",
    "trust_remote_code": "HF_MODEL_TRUST_REMOTE_CODE",
}
_SAGEMAKER_PORT = "8080"
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
# There is no level above warning: it would hide what the environment has opened up.
_LOG_LEVELS = {"trace": "debug", "debug": "debug", "info": "info"} | dict.fromkeys(
    ["warn", "warning", "error", "critical", "off"], "warning"
)


class _StrayError(Exception):
    """The variable was not meant for shoal."""


def names_a_model(environment: Mapping[str, str]) -> bool:
    return any(environment.get(names["model_id"], "").strip() for names in (_VARIABLES, _SAGEMAKER_VARIABLES))


def read_variables(environment: Mapping[str, str], flags: Collection[str]) -> tuple[Words, list[str]]:
    """Words for the settings that `flags` leave open, and a line for the log about each stray variable."""
    words, notes = _read(_VARIABLES, environment, flags)
    if "model_id" not in {*flags, *words}:
        sagemakers, more_notes = _read(_SAGEMAKER_VARIABLES, environment, {*flags, *words})
        port = {} if "port" in flags else {"port": Word(_SAGEMAKER_PORT, _SAGEMAKER_VARIABLES["model_id"])}
        words, notes = port | sagemakers | words, notes + more_notes
    if "api_key" not in flags and (key_variable := _find_api_key_variable(environment)):
        words["api_key"] = Word(key := environment[key_variable].strip(), key_variable)
        conflicting = [
            variable for variable in API_KEY_VARIABLES if environment.get(variable, "").strip() not in ("", key)
        ]
        notes += [f"Ignoring {variable}: {key_variable} takes precedence." for variable in conflicting]
    return words, notes + _describe_prefixed_variables(environment)


def _find_api_key_variable(environment: Mapping[str, str]) -> str | None:
    """If all that are set are empty, returns an empty one: a missing secret must not leave the server open."""
    variables = [variable for variable in API_KEY_VARIABLES if variable in environment]
    return min(variables, key=lambda variable: not environment[variable].strip(), default=None)


def _describe_prefixed_variables(environment: Mapping[str, str]) -> list[str]:
    """A log line for each variable such as SHOAL_HOSTNAME, which looks like a setting and is not read."""
    return [
        f"Ignoring {variable}: pass {flag_name(name)} instead."
        for name in Settings.__struct_fields__
        if (variable := f"SHOAL_{name.upper()}") not in API_KEY_VARIABLES
        and environment.get(variable)
        and not _SERVICE_LINK.match(environment[variable])
    ]


def _read(variables: dict[str, str], environment: Mapping[str, str], taken: Collection[str]) -> tuple[Words, list[str]]:
    words, notes = {}, []
    for name, variable in variables.items():
        if variable not in environment or tgi.RENAMED.get(name, name) in taken:
            continue
        if text := environment[variable].strip():
            try:
                words[name] = Word(_value(name, text), variable)
            except _StrayError as reason:
                notes.append(f"Ignoring {variable}: {reason}.")
    return tgi.renamed(words), notes


def _value(name: str, text: str) -> str | list[str]:
    if name.endswith("port") and _SERVICE_LINK.match(text):
        raise _StrayError("it is the address of a Kubernetes Service")
    if name == "hostname" and (not _is_address(text) or text == socket.gethostname()):
        raise _StrayError("it is a machine's name. To serve other machines, pass --hostname 0.0.0.0")
    if name == "cors_allow_origin":
        return text.replace(",", " ").split()
    if name == "log_level":
        # TGI takes a list such as info,text_generation_router=debug.
        levels = [_LOG_LEVELS[part] for part in text.lower().split(",") if part in _LOG_LEVELS]
        if not levels:
            raise _StrayError("it is not debug, info or warning")
        return levels[0]
    return text


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
