"""What the parts of the GPU check share: the device, models with no weights, and a server to ask."""

import asyncio
import contextlib
import json
import random
import sys
import time
import traceback
from importlib.metadata import version

import aiohttp
import torch
from serving import serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model
from shoal_proto.settings import Settings
from shoal_shard.devices import choose_devices, require_triton
from shoal_shard.stored import ModelFiles


def llama(vocab, hidden, mlp, layers, heads, kv_heads, head_size, context, tied=False):
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "rope_theta": 500_000.0,
        "rms_norm_eps": 1e-5,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def mixture(model, experts, chosen, width):
    sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return model | sizes | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def windowed(model, tokens):
    """Every other layer has the window. A grammar needs an end token, so this kind of model has one."""
    window = {"sliding_window": tokens, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16 * model["head_dim"]}
    return model | window | {"model_type": "gemma3_text", "eos_token_id": model["vocab_size"] - 1}


def encoder(vocab, hidden, layers, heads, context):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    kind = {"model_type": "bert", "architectures": ["BertModel"]}
    return kind | sizes | {"num_attention_heads": heads, "max_position_embeddings": context}


# Three shards split these unevenly in every dimension.
SMALL, TINY = llama(32_003, 1024, 2816, 4, 8, 2, 128, 4096), llama(101, 32, 64, 1, 4, 2, 16, 48)
MODELS = {
    # The shapes of Llama 3.1 8B, Llama 3.2 1B, Qwen3 30B-A3B and Gemma 3 4B.
    "8B": llama(128_256, 4096, 14_336, 32, 32, 8, 128, 131_072),
    "1B": llama(128_256, 2048, 8192, 16, 32, 8, 64, 131_072, tied=True),
    "30B-A3B": mixture(llama(151_936, 2048, 6144, 48, 32, 4, 128, 40_960), 128, 8, 768),
    "4B": windowed(llama(262_208, 2560, 10_240, 34, 8, 4, 256, 131_072, tied=True), 1024),
    "small": SMALL,
    "small-mixture": mixture(SMALL, 16, 6, 384),
    "small-windowed": windowed(SMALL, 300),
    "small-encoder": encoder(32_003, 768, 4, 12, 512),
    "tiny": TINY,
    "tiny-mixture": mixture(TINY, 3, 2, 16),
    "tiny-windowed": windowed(TINY, 3),
    "tiny-encoder": encoder(101, 32, 1, 2, 16),
}


class Bench:
    def __init__(self, rehearsal, folder):
        self.rehearsal, self.folder, self.num_failed = rehearsal, folder, 0
        self.device = torch.device("cpu") if rehearsal else torch.device("cuda", 0)
        self.dtype = torch.float16 if rehearsal else torch.bfloat16
        self.large_models = ["tiny"] if rehearsal else ["8B", "1B"]
        self.large_mixture, self.large_windowed = ("tiny-mixture", "tiny-windowed") if rehearsal else ("30B-A3B", "4B")
        self.small_mixture, self.small_windowed, self.small_encoder = (
            f"{'tiny' if rehearsal else 'small'}-{kind}" for kind in ("mixture", "windowed", "encoder")
        )
        self.quantized_forms = ["int4"] if rehearsal else ["int4", "int8"]
        self.step_rows = 4 if rehearsal else 2048
        self.random = random.Random(0)

    def describe(self):
        """Also stops the check at once if it cannot run here."""
        try:
            choose_devices(Settings(model_id="", device=self.device.type))
            require_triton(self.device, self.dtype)
        except StartupError as error:
            raise SystemExit(f"{error}\nWith no GPU, try: make gpu-check ARGS=--rehearse") from error
        where = "Triton's interpreter: no figure below says anything about a GPU"
        if not self.rehearsal:
            where = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        return ", ".join([*(f"{name} {version(name)}" for name in ("shoal", "torch", "triton", "transformers")), where])

    @contextlib.contextmanager
    def attempt(self, what):
        """Reports a failure, and carries on."""
        started = time.monotonic()
        try:
            yield
        except (Exception, SystemExit):
            self.num_failed += 1
            print(f"FAILED  {what}\n{traceback.format_exc()}")
        else:
            print(f"ok      {what} ({time.monotonic() - started:.1f} s)")

    def model(self, name):
        """Its description. Its folder has a config, and a tokenizer in which each token is its id as a word."""
        folder, config = self.folder / name, MODELS[name] | {"dtype": str(self.dtype).removeprefix("torch.")}
        if not folder.exists():
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))
            (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
            tokenizer = Tokenizer(models.WordLevel({str(id): id for id in range(config["vocab_size"])}, "0"))
            tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
            # Grammars need each token's bytes.
            tokenizer.decoder = decoders.ByteLevel()
            tokenizer.save(str(folder / "tokenizer.json"))
        return describe_model(folder)

    def prompt(self, model, length):
        return self.random.choices(range(MODELS[model]["vocab_size"]), k=length)

    @contextlib.contextmanager
    def server(self, model, num_shards=1, ask=None, **settings):
        """The real launcher, as a function from requests, sent all at once, to their answers.

        They generate, unless `ask` is `embed`.
        """
        self.model(model)
        settings = {"load_format": "dummy", "backend": "cuda", "speculate": 0, "num_shards": num_shards} | settings
        flags = [f"--{key.replace('_', '-')}{'' if value is True else f'={value}'}" for key, value in settings.items()]
        if self.rehearsal:
            flags += ["--device", "cpu", "--max-batch-prefill-tokens", str(self.step_rows), "--kv-cache-memory", "1MiB"]
        else:
            flags += ["--device", ",".join(f"cuda:{rank % torch.cuda.device_count()}" for rank in range(num_shards))]
        launcher = [sys.executable, "-m", "shoal_launcher", "--model-id", "MODEL", "--port", "PORT", *flags]
        log = self.folder / "server.log"
        try:
            logged = ["sh", "-c", 'exec "$@" 2>"$0"', str(log), *launcher]
            with serving("shoal", logged, str(self.folder / model), {}) as server:
                self.ready_s = server.ready_s
                print(f"        ready in {server.ready_s:.1f} s")
                yield lambda requests: asyncio.run(_ask_all(server.port, ask or generate, requests))
        except BaseException:
            print(f"The end of the server's log:\n{log.read_text()[-6000:]}")
            raise

    def transformers_model(self, name, dtype, quantize=None):
        """With the weights that `--load-format dummy` makes on this device, as `--quantize` rounds them."""
        from transformers import AutoConfig, AutoModelForCausalLM

        from shoal_shard.native import NativeModel
        from shoal_shard.split import Piece

        plan = NativeModel(self._dummy_files(name, quantize)).plan
        with self.device:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.folder / name), dtype=dtype)
        for tensor_name, parameter in model.eval().requires_grad_(False).named_parameters():
            if quantize and parameter.ndim == 2:
                piece = Piece(
                    tensor_name.removesuffix(".weight"), *parameter.shape, *(slice(0, n) for n in parameter.shape)
                )
                parameter.copy_(plan.read(piece, self.device).dequantize())
            else:
                parameter.copy_(plan.checkpoint.read(tensor_name, tuple(parameter.shape), ()))
        return model

    def streamed_model(self, name):
        """The same, in float32, for any family. It makes each matrix again when it is used."""
        from transformers import AutoModel, AutoModelForCausalLM

        from shoal_shard.fallback.modules import streamed
        from shoal_shard.fallback.stored import StoredModules

        loader = AutoModelForCausalLM if self.model(name).task == "generate" else AutoModel
        return streamed(StoredModules(self._dummy_files(name), [loader]))

    def _dummy_files(self, name, quantize=None):
        settings = Settings(model_id=name, load_format="dummy", quantize=quantize)
        return ModelFiles(str(self.folder / name), self.model(name), settings, self.device)


async def generate(post, request):
    """From a prompt and its parameters to the answer's details."""
    prompt, parameters = request
    return (await post("generate", inputs=_words(prompt), parameters={"details": True} | parameters))["details"]


async def embed(post, text):
    return (await post("v1/embeddings", input=_words(text)))["data"][0]["embedding"]


def _words(tokens):
    return " ".join(map(str, tokens))


async def _ask_all(port, ask, requests):
    async def post(route, **body):
        async with session.post(f"http://127.0.0.1:{port}/{route}", json=body) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.json()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(ask(post, request) for request in requests))
