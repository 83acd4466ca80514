"""Command lines and environments that were written for TGI."""

import json
import logging
import socket
from pathlib import Path

import pytest
from server import launching
from typer.testing import CliRunner

from shoal_launcher import cli, tgi
from shoal_launcher.flags import flag_name
from shoal_launcher.invocation import launcher_command
from shoal_proto.settings import Settings, TgiSettings

# Every flag of TGI's launcher. A switch has the value True.
HONOURED = {
    "model_id": "owner/model",
    "revision": "v2",
    "tokenizer_config_path": "/data/tokenizer_config.json",
    "dtype": "float16",
    "kv_cache_dtype": "fp8_e4m3fn",
    "quantize": "bitsandbytes-nf4",
    "rope_scaling": "linear",
    "rope_factor": 2.0,
    "trust_remote_code": True,
    "max_concurrent_requests": 128,
    "max_best_of": 2,
    "max_stop_sequences": 4,
    "max_top_n_tokens": 5,
    "max_client_batch_size": 4,
    "max_total_tokens": 2048,
    "max_input_tokens": 1024,
    "max_batch_prefill_tokens": 4096,
    "max_batch_total_tokens": 16000,
    "max_batch_size": 8,
    "cuda_memory_fraction": 0.5,
    "cuda_graphs": "0",
    "speculate": 2,
    "validation_workers": 3,
    "hostname": "127.0.0.2",
    "port": 80,
    "shard_uds_path": "/tmp/text-generation-server",
    "huggingface_hub_cache": "/data",
    "weights_cache_override": "/weights",
    "api_key": "sesame",
    "payload_limit": 2000000,
    "json_output": True,
    "disable_grammar_support": True,
    "graceful_termination_timeout": 5,
    "master_addr": "localhost",
    "master_port": 29500,
    "otlp_endpoint": "http://localhost:4317",
    "otlp_service_name": "router",
}
IGNORED = {
    "waiting_served_ratio": 0.3,
    "max_waiting_tokens": 20,
    "prometheus_port": 9000,
    "enable_prefill_logprobs": True,
    "watermark_gamma": 0.5,
    "watermark_delta": 2.0,
    "disable_custom_kernels": True,
    "usage_stats": "off",
    "ngrok_authtoken": "sesame",
    "ngrok_edge": "edge",
    "cuda_graphs": "1,2,4",
}
REFUSED = {"kv_cache_dtype": "fp8_e5m2", "lora_adapters": "a,b=/c", "rope_scaling": "dynamic", "ngrok": True}


def invoke(*words, program="launcher", run=None, **environment):
    invocations = []
    result = CliRunner().invoke(launcher_command(run or invocations.append, environment, program), words)
    return result, invocations


def interpret(*words, **environment):
    result, invocations = invoke(*words, **{"MODEL_ID": "m"} | environment)
    assert result.exit_code == 0, result.output
    return invocations[0]


def refusal(*words, **environment):
    result, invocations = invoke(*words, **{"MODEL_ID": "m"} | environment)
    assert (result.exit_code, invocations) == (2, [])
    return result.output


def as_flags(values):
    return [flag_name(name) + ("" if value is True else f"={value}") for name, value in values.items()], {}


def as_variables(values):
    return [], {name.upper(): "true" if value is True else str(value) for name, value in values.items()}


@pytest.fixture(params=[(as_flags, flag_name), (as_variables, str.upper)], ids=["flags", "variables"])
def form(request):
    return request.param


def test_honoured(form):
    words, environment = form[0](HONOURED | {"num_shard": 2, "sharded": "true", "cors_allow_origin": "https://a.test"})
    settings = interpret(*words, **environment).settings
    assert settings == Settings(**HONOURED, num_shards=2, cors_allow_origin=("https://a.test",))


def test_ignored_with_one_line_each(form):
    words, environment = form[0](IGNORED)
    invocation = interpret(*words, **environment)
    assert invocation.settings == Settings(model_id="m", cuda_graphs="1,2,4")
    assert sorted(line.split(":")[0] for line in invocation.warnings) == sorted(
        f"Ignoring {form[1](n)}" for n in IGNORED
    )
    assert "sesame" not in str(invocation.warnings)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(form, name):
    words, environment = form[0]({name: REFUSED[name]})
    assert form[1](name) in refusal(*words, **environment)


def test_short_flags_and_the_old_name_of_the_input_limit():
    invocation = interpret("-p", "81", "-g", "7", "-e", "--max-input-length", "9")
    assert invocation.settings == Settings(model_id="m", port=81, graceful_termination_timeout=7, max_input_tokens=9)
    assert invocation.logs_environment
    assert "--max-input-tokens" in refusal("--max-input-length", "9", "--max-input-tokens", "9")
    assert "MAX_INPUT_TOKENS" in refusal(MAX_INPUT_LENGTH="9", MAX_INPUT_TOKENS="9")


def test_a_flag_wins_over_a_variable_even_a_bad_one():
    words = "--model-id other --num-shards 2 --max-input-length 5 --no-trust-remote-code --dtype float32"
    invocation = interpret(*words.split(), NUM_SHARD="4", MAX_INPUT_TOKENS="6", TRUST_REMOTE_CODE="true", DTYPE="fp16")
    assert invocation.settings == Settings(model_id="other", num_shards=2, max_input_tokens=5, dtype="float32")
    assert invocation.variables == invocation.warnings == []


def test_a_bad_variable_is_named():
    assert "DTYPE: 'fp16'" in refusal(DTYPE="fp16")


def test_the_variables_that_have_no_flag_in_tgi():
    invocation = interpret(
        LOG_LEVEL="text_generation_router=debug,WARN", COMPUTE_TYPE="1-h100", PREFIX_CACHING="0", ATTENTION="paged"
    )
    assert invocation.settings == Settings(
        model_id="m", log_level="warning", compute_type="1-h100", prefix_caching=False
    )
    assert [line.split(":")[0] for line in invocation.warnings] == ["Ignoring ATTENTION"]


def test_sagemakers_variables_apply_only_where_they_name_the_model():
    variables = {"HF_MODEL_ID": "s", "HF_MODEL_REVISION": "r", "SM_NUM_GPUS": "4", "HF_MODEL_QUANTIZE": "awq"}
    variables["HF_MODEL_TRUST_REMOTE_CODE"] = "true"
    expected = Settings(model_id="s", revision="r", num_shards=4, quantize="awq", trust_remote_code=True, port=8080)
    assert interpret(MODEL_ID="", **variables).settings == expected
    assert interpret(**variables).settings == Settings(model_id="m")


def test_the_model_is_required():
    assert "--model-id" in refusal(MODEL_ID=" ")


@pytest.mark.parametrize(
    ("program", "words", "environment", "count"),
    [
        ("launcher", "", {"CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        ("launcher", "--sharded true", {"CUDA_VISIBLE_DEVICES": "0,1"}, 2),
        (tgi.PROGRAM, "", {}, 1),
        (tgi.PROGRAM, "", {"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "all"}, 2),
        (tgi.PROGRAM, "", {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "all"}, 1),
        (tgi.PROGRAM, "", {"NVIDIA_VISIBLE_DEVICES": "all"}, 3),
        (tgi.PROGRAM, "--sharded false", {"NVIDIA_VISIBLE_DEVICES": "all"}, 1),
        (tgi.PROGRAM, "--device cpu", {"NVIDIA_VISIBLE_DEVICES": "all"}, 1),
        (tgi.PROGRAM, "--num-shard 2", {"NVIDIA_VISIBLE_DEVICES": "all"}, 2),
    ],
)
def test_the_number_of_shards(tmp_path, monkeypatch, program, words, environment, count):
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(tgi, "DEVICE_FILES", tmp_path)
    assert interpret(*words.split(), program=program, **environment).settings.num_shards == count


def test_sharded_needs_two_shards():
    assert "two or more" in refusal("--sharded", "true", "--num-shard", "1")


@pytest.mark.parametrize("name", ["3f2a9c1d7b6e", "localhost", "10.1.2.3"])
def test_a_containers_host_name_is_not_the_address(monkeypatch, name):
    monkeypatch.setattr(socket, "gethostname", lambda: "10.1.2.3")
    assert interpret(HOSTNAME=name).settings.hostname == "127.0.0.1"


def test_variables_meant_for_others_change_nothing():
    links = dict.fromkeys(["PORT", "MASTER_PORT", "PROMETHEUS_PORT", "GRPC_PORT", "SHOAL_PORT"], "tcp://10.0.0.1:80")
    others = {"DEVICE": "mps", "BACKEND": "x", "FETCH_IMAGES": "1", "ENV": "prod", "LOG_LEVEL": "20", "NGROK": "false"}
    invocation = interpret(**links, **others, QUANTIZE="")
    assert invocation.settings == Settings(model_id="m")
    assert not invocation.logs_environment


@pytest.mark.parametrize(
    ("variable", "value"), [("HOSTNAME", "0.0.0.0"), ("CORS_ALLOW_ORIGIN", "*"), ("TRUST_REMOTE_CODE", "true")]
)
def test_a_variable_that_opens_something_up_is_warned_of_at_any_log_level(variable, value):
    invocation = interpret(LOG_LEVEL="error", **{variable: value})
    assert invocation.settings.log_level == "warning"
    assert [variable in line for line in invocation.warnings] == [True]


@pytest.mark.parametrize("key", ["", "open sesame", "sésame"])
def test_an_unusable_key_stops_start_up_and_is_not_shown(key):
    for output in (refusal(API_KEY=key), refusal("--api-key", key)):
        assert "one word of ASCII" in output
        assert "same" not in output


@pytest.mark.parametrize("variable", ["API_KEY", "SHOAL_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"])
def test_each_key_variable_sets_the_key_and_may_not_be_empty(variable):
    assert interpret(**{variable: "sesame"}).settings.api_key == "sesame"
    assert interpret("--api-key", "flag", **{variable: "sesame"}).settings.api_key == "flag"
    assert variable in refusal(**{variable: ""})


def test_the_first_nonempty_key_variable_takes_precedence():
    invocation = interpret(API_KEY="", SHOAL_API_KEY="sesame", VLLM_API_KEY="other", LLAMA_API_KEY="sesame")
    assert invocation.settings.api_key == "sesame"
    assert invocation.warnings == ["Ignoring VLLM_API_KEY: SHOAL_API_KEY takes precedence."]


def test_a_prefixed_variable_that_is_not_read_is_reported():
    warnings = interpret(SHOAL_MAX_TOTAL_TOKENS="9", SHOAL_PORT="tcp://10.0.0.1:80").warnings
    assert warnings == ["Ignoring SHOAL_MAX_TOTAL_TOKENS: pass --max-total-tokens instead."]


def test_a_key_from_a_file_loses_its_line_end():
    assert interpret(API_KEY="sesame\r\n").settings.api_key == "sesame"


def test_the_log_has_the_settings_and_the_defaults_but_no_key(model_folder, monkeypatch, caplog):
    (model_folder / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20, "num_beams": 4, "min_length": 0, "stop_strings": "END"})
    )
    for name in ("_run", "_on_stop_signal", "configure_logging"):
        monkeypatch.setattr(cli, name, lambda *_: None)
    with caplog.at_level(logging.INFO):
        result, _ = invoke("--env", run=cli.launch, MODEL_ID=str(model_folder), API_KEY="sesame", PORT="0")
    assert result.exit_code == 0
    assert all(part in caplog.text for part in ("API_KEY, MODEL_ID, PORT", "'port': 0", "temperature 0.6, top_k 20"))
    assert "stop_strings ['END']" in caplog.text
    assert "Ignoring num_beams in generation_config.json" in caplog.text
    assert "sesame" not in caplog.text + result.output


def test_with_json_output_even_the_last_word_is_json(model_folder):
    (model_folder / "model.safetensors").unlink()
    with launching("--ngrok-edge", "edge", model=model_folder, env={"JSON_OUTPUT": "true"}) as server:
        assert server.process.wait(30) == 1
        lines = [json.loads(line) for line in server.log().splitlines()]
    assert [line["level"] for line in lines] == ["INFO", "WARNING", "ERROR"]
    assert "model.safetensors" in lines[-1]["message"]


def test_tgis_own_flags_are_in_its_manual_and_out_of_the_help():
    shown = invoke("--help")[0].output.split()
    manual = (Path(__file__).parents[2] / "docs/tgi.md").read_text()
    for name in (*TgiSettings.__struct_fields__, *(flag.name for flag in tgi.FLAGS)):
        assert flag_name(name) not in shown
        assert f"`{flag_name(name)}`" in manual or f"`{name.upper()}`" in manual


def test_several_hosts_take_a_shard_each_or_under_tgis_name_one_for_each_gpu():
    words = "--num-nodes", "3", "--master-addr", "leader"
    assert interpret(*words).settings.num_shards == 3
    assert interpret(*words, program=tgi.PROGRAM, CUDA_VISIBLE_DEVICES="0,1").settings.num_shards == 6
    assert list(interpret(*words, "--num-shards", "7", "--node-rank", "2").settings.local_ranks) == [4, 5, 6]


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("--node-rank 1", "--node-rank"),
        ("--num-nodes 2", "--master-addr"),
        ("--num-nodes 2 --master-addr leader --num-shards 1", "--num-shards"),
        ("--num-nodes 2 --master-addr leader --master-port 65534", "--master-port"),
    ],
)
def test_hosts_that_could_never_meet_are_refused(words, flag):
    assert f"for {flag}" in refusal(*words.split())
