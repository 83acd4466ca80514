"""Every setting, declared once. The launcher derives its flags, their help and their checks from this class."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shoal_proto.limits import MAX_TOP_LOGPROBS

# Settings whose values no message or log may show.
SECRETS = frozenset({"api_key"})
# The hosts' shared secret is not a setting, so that it cannot be put on a command line.
SECRET_VARIABLE = "SHOAL_NODE_SECRET"
# In order of precedence: TGI's variable, the one that the `shoal` commands read, vLLM's, and llama.cpp's.
API_KEY_VARIABLES = "API_KEY", "SHOAL_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"
DEFAULT_PORT = 3000

Count = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
TgiForm = Literal[
    "awq",
    "bitsandbytes",
    "bitsandbytes-fp4",
    "bitsandbytes-nf4",
    "compressed-tensors",
    "eetq",
    "exl2",
    "fp8",
    "gptq",
    "marlin",
]


class Bytes(int):
    """A size, which the command line also takes with a unit, such as 512MiB or 4GB."""


class TgiSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What shoal honours only for the sake of deployments made for TGI. `--help` leaves these out."""

    huggingface_hub_cache: Annotated[str | None, Meta(description="The folder of the Hub's cache.")] = None
    weights_cache_override: Annotated[
        str | None, Meta(description="A folder that holds the weight files, which are then not downloaded.")
    ] = None
    shard_uds_path: Annotated[
        str | None, Meta(description="The start of the name of the private folder that holds the shards' sockets.")
    ] = None
    cuda_graphs: Annotated[
        Annotated[str, Meta(pattern=r"^\d+(,\d+)*$")] | None,
        Meta(description="0 turns CUDA graphs off. Sizes are ignored, since every decoding step has a graph."),
    ] = None
    compute_type: Annotated[
        Annotated[str, Meta(pattern=r"^[ -~]+\Z")] | None, Meta(description="The value of the x-compute-type header.")
    ] = None
    validation_workers: Annotated[Count | None, Meta(description="Only repeated in /info.")] = None


class Settings(TgiSettings, frozen=True, kw_only=True):
    model_id: Annotated[str, Meta(description="A model's id on the Hugging Face Hub, or a local folder.")]
    revision: Annotated[str | None, Meta(description="A branch, tag or commit of the model on the Hub.")] = None
    num_shards: Annotated[
        Count, Meta(description="Processes to split the model over, on all hosts together. At most one for each head.")
    ] = 1
    device: Annotated[
        Annotated[str, Meta(pattern=r"^(auto|cpu|cuda|cuda:\d{1,2}(,cuda:\d{1,2})*)$")],
        Meta(description="cpu, cuda, or a GPU for each shard, as in cuda:2,cuda:3; auto is cuda if there is a GPU."),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        Meta(description="The kernels: auto takes the device's fused ones, and reference is plain PyTorch."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(description="The precision of weights, and by default of the KV cache: auto keeps the checkpoint's."),
    ] = "auto"
    quantize: Annotated[
        Literal["int8", "int4", TgiForm] | None,
        Meta(description="Hold the weights in int8 or int4. TGI's names select the nearer of the two."),
    ] = None
    quantize_ignore: Annotated[
        tuple[str, ...],
        Meta(description="A regular expression for modules that --quantize and --activation-dtype skip. Repeatable."),
    ] = ()
    activation_dtype: Annotated[
        Literal["auto", "fp8"],
        Meta(description="fp8 multiplies the layers' matrices on fp8 tensor cores (W8A8); auto follows --dtype."),
    ] = "auto"
    kv_cache_dtype: Annotated[
        # The aliases are vLLM's and TGI's.
        Literal["auto", "fp8", "fp8_e4m3", "fp8_e4m3fn"],
        Meta(description="fp8 stores keys and values in float8 e4m3, as do its two aliases; auto follows --dtype."),
    ] = "auto"
    speculate: Annotated[
        Literal["auto"] | Annotated[int, Meta(ge=0, le=64)],
        Meta(description="Drafts for each sequence in a step: auto takes as many as pay, and 0 turns them off."),
    ] = "auto"
    draft_model: Annotated[
        str | None, Meta(description="A smaller model with the same vocabulary, to make drafts: a Hub id or a folder.")
    ] = None
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        Meta(description="Whose model code runs: auto takes a native family if there is one, and else transformers'."),
    ] = "auto"
    model_family: Annotated[
        str | None, Meta(description="Your own family for this model, as module:name of its function.")
    ] = None
    trust_remote_code: Annotated[bool, Meta(description="Run the Python code that comes with the model.")] = False
    expert_parallel: Annotated[
        bool, Meta(description="Deal experts out whole to the shards, instead of splitting each by width.")
    ] = False
    load_format: Annotated[
        Literal["safetensors", "dummy"],
        Meta(description="Where the weights come from: dummy makes random ones, to measure speed with no checkpoint."),
    ] = "safetensors"
    kv_cache_memory: Annotated[
        Bytes | None,
        Meta(description="The KV cache's size over all shards, such as 4GiB. Default: what the memory budget leaves."),
    ] = None
    cuda_memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)], Meta(description="The share of each GPU's memory that shoal may use.")
    ] = 1
    prefix_caching: Annotated[bool, Meta(description="Share the KV cache between prompts that start alike.")] = True
    rope_scaling: Annotated[
        Literal["linear", "yarn"] | None, Meta(description="How --rope-factor stretches positions. Default: linear.")
    ] = None
    rope_factor: Annotated[
        Annotated[float, Meta(ge=1, le=1024)] | None,
        Meta(description="Lengthen the model's context this many times, by scaling its rotary positions."),
    ] = None

    generation_defaults: Annotated[
        bool, Meta(description="Fill in what a request leaves out from the model's generation_config.json.")
    ] = True
    chat_template: Annotated[str | None, Meta(description="A Jinja file to use as the chat template.")] = None
    tokenizer_config_path: Annotated[
        str | None, Meta(description="A tokenizer_config.json to take the chat template and special tokens from.")
    ] = None
    tool_parser: Annotated[
        str | None, Meta(description="The format of tool calls. Default: the one that the chat template shows.")
    ] = None
    disable_grammar_support: Annotated[bool, Meta(description="Refuse requests for structured output.")] = False
    fetch_images: Annotated[bool, Meta(description="Download images from public http and https addresses.")] = False

    served_model_name: Annotated[
        str | None, Meta(description="The model's name in replies and in /v1/models. Default: --model-id.")
    ] = None
    api_key: Annotated[
        Annotated[str, Meta(pattern=r"^[!-~]+\Z")] | None,
        Meta(description="A key that HTTP and gRPC requests must bring: one word of ASCII characters."),
    ] = None
    cors_allow_origin: Annotated[
        tuple[str, ...], Meta(description="A site whose pages may call the server, or *. Repeatable.")
    ] = ()
    # To a socket, an empty name is every interface.
    hostname: Annotated[
        Annotated[str, Meta(min_length=1)], Meta(description="The address to listen on; 0.0.0.0 is every interface.")
    ] = "127.0.0.1"
    port: Annotated[Port | None, Meta(description="The HTTP port; 0 takes any free one. Default: 3000.")] = None
    grpc_port: Annotated[
        Port | None, Meta(description="The gRPC port. Default: 3001, or any free one when --port is given.")
    ] = None

    num_nodes: Annotated[
        Count, Meta(description="Hosts to spread the shards over. Each runs a launcher, and at least one shard.")
    ] = 1
    node_rank: Annotated[
        Annotated[int, Meta(ge=0)], Meta(description="Which of the hosts this is. Node 0 leads, and takes requests.")
    ] = 0
    master_addr: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="The name or address at which the other hosts reach node 0."),
    ] = None
    master_port: Annotated[
        Port, Meta(description="The port at which they join it. The shards take the next --num-shards ports.")
    ] = 29500
    node_secret_file: Annotated[
        str | None, Meta(description="A file that holds the hosts' shared secret, in place of SHOAL_NODE_SECRET.")
    ] = None

    max_total_tokens: Annotated[
        Count | None,
        Meta(description="The longest prompt plus output. Default: the model's context, if the KV cache holds it."),
    ] = None
    max_input_tokens: Annotated[
        Count | None, Meta(description="The longest prompt. Default: one less than --max-total-tokens.")
    ] = None
    max_concurrent_requests: Annotated[
        Count, Meta(description="Sequences running or queued; past this, requests are refused with 429.")
    ] = 1024
    max_best_of: Annotated[Count, Meta(description="Choices for one prompt: best_of and n.")] = 128
    max_stop_sequences: Annotated[Count, Meta(description="Stop strings in one request.")] = 64
    max_top_n_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)], Meta(description="Likeliest tokens reported at a position.")
    ] = MAX_TOP_LOGPROBS
    max_client_batch_size: Annotated[Count, Meta(description="Prompts or texts in one request.")] = 2048
    max_batch_total_tokens: Annotated[Count | None, Meta(description="A cap on the tokens in the KV cache.")] = None
    max_batch_size: Annotated[Count, Meta(description="Sequences that run at once.")] = 256
    max_batch_prefill_tokens: Annotated[
        Count | None,
        Meta(description="Tokens in one step; longer prompts are fed in chunks. Default: what suits the device."),
    ] = None
    payload_limit: Annotated[Bytes, Meta(description="The largest request body.")] = Bytes(32 << 20)
    step_timeout: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Seconds after which a step counts as hung. Default: far more than the slowest honest step."),
    ] = None
    graceful_termination_timeout: Annotated[
        Annotated[float, Meta(ge=0)], Meta(description="Seconds that running requests get to finish at shutdown.")
    ] = 90

    log_level: Annotated[Literal["debug", "info", "warning"], Meta(description="How much shoal logs.")] = "info"
    json_output: Annotated[bool, Meta(description="Write the log as one JSON object on each line.")] = False
    otlp_endpoint: Annotated[
        str | None, Meta(description="An OTLP collector to send traces to over gRPC, such as http://localhost:4317.")
    ] = None
    otlp_service_name: Annotated[str, Meta(description="The traces' service.name.")] = (
        "text-generation-inference.router"
    )

    def ranks_of(self, node: int) -> range:
        """The shards that a host runs."""
        return range(node * self.num_shards // self.num_nodes, (node + 1) * self.num_shards // self.num_nodes)

    @property
    def local_ranks(self) -> range:
        return self.ranks_of(self.node_rank)
