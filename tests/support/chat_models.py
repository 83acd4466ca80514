"""The router's intake and choices with no server around them, on small tokenizers that have each family's markup."""

import asyncio
import json
import random
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from shoal_proto import shard_pb2 as pb
from shoal_proto.grammar import GrammarCompiler
from shoal_proto.launch import Launch
from shoal_proto.model import describe_model
from shoal_proto.settings import Settings
from shoal_router.capacity import Capacity
from shoal_router.generation import Generation
from shoal_router.intake import Intake
from shoal_router.metrics import Metrics
from shoal_router.request import Chat, Message, Request, Tool
from shoal_router.scheduling.progress import Progress
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.text.tokenizer import load_tokenizer

END = "<|end|>"
WEATHER = Tool(
    "get_weather",
    "The weather in a city.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 3},
        },
        "required": ["city"],
        "$defs": {"day": {"type": "integer", "minimum": 0, "maximum": 6}},
    },
)
# Its name starts the other's.
GET = Tool("get")


@dataclass(frozen=True)
class Family:
    # How a model of the family calls get_weather for Oslo, and then, if it can, get.
    says: str
    # Jinja for one `call` in the history. With none, the template drops calls.
    call: str = ""
    # What else the family's template has in its source.
    mentions: str = ""
    specials: list = field(default_factory=list)
    # Added tokens that are not flagged as special.
    tags: list = field(default_factory=list)
    shows_tools: bool = True
    generation_prompt: str = ""

    @property
    def template(self):
        tools = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}" if self.shows_tools else ""
        return (
            f"{{# {self.mentions} #}}{tools}"
            "{% for m in messages %}<|turn|>{{ m.role }} {{ m.tool_call_id }}{{ m.tools }}\n{{ m.content }}"
            f"{{% for c in m.tool_calls %}}{{% set call = c.function %}}{self.call}{{% endfor %}}<|end|>{{% endfor %}}"
            f"{{% if add_generation_prompt %}}<|turn|>assistant\n{self.generation_prompt}{{% endif %}}"
        )


_OSLO = '{"name": "get_weather", "arguments": {"city": "Oslo", "days": [1]}}'
_GET = '{"name": "get", "arguments": {}}'
_HERMES = {
    "says": f"<tool_call>\n{_OSLO}\n</tool_call>\n<tool_call>\n{_GET}\n</tool_call>",
    "call": '<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n</tool_call>',
}
_HERMES_TAGS = ["<tool_call>", "</tool_call>"]
_THINKING_TAGS = ["<think>", "</think>"]

FAMILIES = {
    "qwen3": Family(
        **_HERMES,
        tags=_HERMES_TAGS + _THINKING_TAGS,
        generation_prompt="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "tags as text": Family(**_HERMES, mentions="<think>"),
    "ernie": Family(
        **_HERMES,
        mentions="<response>",
        tags=[*_HERMES_TAGS, *_THINKING_TAGS, "<response>", "</response>"],
        generation_prompt="<think>\n",
    ),
    "qwen3-coder": Family(
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n[1]\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
        "<tool_call><function={{ call.name }}>{% for key, value in call.arguments | items %}"
        "<parameter={{ key }}>{{ value }}<{{ key }}>{% endfor %}</tool_call>",
        tags=_HERMES_TAGS,
    ),
    "llama3": Family(
        '{"name": "get_weather", "parameters": {"city": "Oslo", "days": [1]}}',
        "{{ raise_exception('One at a time') if m.tool_calls | length > 1 }}"
        '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}',
        mentions="<|start_header_id|>",
        specials=["<|python_tag|>"],
    ),
    "mistral-json": Family(
        f"[TOOL_CALLS] [{_OSLO}, {_GET}]",
        "{{ raise_exception('Bad id') if c.id | length != 9 }}[TOOL_CALLS]{{ call | tojson }}{{ c.id }}",
        specials=["[TOOL_CALLS]"],
    ),
    "mistral": Family(
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo", "days": [1]}[TOOL_CALLS]get[ARGS]{}',
        "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
        mentions="[THINK]",
        specials=["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "granite": Family(
        f"<|tool_call|>[{_OSLO}, {_GET}]", mentions="<|start_of_role|><|tool_call|>", specials=["<|tool_call|>"]
    ),
    "phi4-mini": Family(
        f"<|tool_call|>[{_OSLO}, {_GET}]<|/tool_call|>",
        mentions="<|tool|><|/tool|>",
        tags=["<|tool_call|>", "<|/tool_call|>"],
        shows_tools=False,
    ),
    "plain": Family(f"[{_OSLO}, {_GET}]", shows_tools=False),
}


@cache
def _vocabulary():
    """Every byte, and tokens that straddle the borders of markup, since nothing splits the text that it learns from."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    texts = [family.says for family in FAMILIES.values()] + ["<think>\nSo x <= y.\n</think>\n\nYes."] * 3
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def save_tokenizer(folder, family):
    backend = Backend.from_str(_vocabulary())
    backend.add_special_tokens([END, "<|turn|>", *family.specials])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in family.tags])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=family.template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def ask(text="Hello", **options):
    """A Request with one Chat. Each option goes to the one of the two that has it."""
    of_chat = {name: options.pop(name) for name in Chat.__struct_fields__ if name in options}
    return Request(prompts=[Chat(**{"messages": [Message("user", text)]} | of_chat)], **options)


class ChatModel:
    def __init__(self, folder, family, vocab_size=None, **settings):
        """With no family, the folder has a tokenizer already."""
        self.family = family
        self.reference = save_tokenizer(folder, family) if family else PreTrainedTokenizerFast.from_pretrained(folder)
        settings = Settings(model_id="test", **settings)
        launch = Launch(
            settings=settings, private_folder="", model_folder=str(folder), threads_per_shard=1, memory_budget_bytes=0
        )
        vocab_size = vocab_size or len(self.reference)
        sizes = {"vocab_size": vocab_size, "num_attention_heads": 1, "max_position_embeddings": 4096}
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
        model = describe_model(folder)
        capacity = Capacity(256, 4096, 0, 4096, 4095, 64)
        self._metrics = Metrics(Scheduler(), capacity)
        self.intake = Intake(launch, load_tokenizer(str(folder), settings), model, capacity)
        self._compiler = GrammarCompiler(self.intake.vocabulary) if self.intake.vocabulary else None

    def start(self, request):
        self.intake.check(request)
        return asyncio.run(self.intake.make_choices(request))[0]

    def prompt(self, request):
        return self.reference.decode(self.start(request).sequence.tokens)

    def encode(self, text):
        return self.reference.encode(text)

    def allows(self, request, text):
        """Whether the request's grammar lets the model say this, and end."""
        matcher = self._compiler.matcher(self.start(request).sequence.grammar)
        for token in self.encode(text + END):
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return not matcher.is_error()

    def reply(self, request, output, tokens_per_step=1):
        """The whole reply to a text or tokens. Unless they end with END, the limit has cut them."""
        tokens = self.encode(output) if isinstance(output, str) else output
        choice = self.start(request)
        self.generation = generation = Generation(request, [choice], 0, self._metrics, resume=lambda job: None)
        for start in range(0, len(tokens), tokens_per_step):
            ids = tokens[start : start + tokens_per_step]
            step = Progress(choice.sequence, ids)
            if request.logprobs:
                step.scored_tokens = [pb.Token(id=id) for id in ids]
            if start + tokens_per_step >= len(tokens):
                step.finish = pb.FINISH_END_TOKEN if tokens[-1] == self.reference.eos_token_id else pb.FINISH_LENGTH
            if generation.advance(step, 1):
                break
        self.events = list(generation._unread[0])
        return asyncio.run(generation.collect())[0]

    def babble(self, request, seed, max_tokens=300):
        """Random tokens that the request's grammar allows, leaning to those that open and close things."""
        rng, tokens = random.Random(seed), []
        matcher = self._compiler.matcher(self.start(request).sequence.grammar)
        while len(tokens) < max_tokens and self.reference.eos_token_id not in tokens[-1:]:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), (matcher.get_error(), self.reference.decode(tokens))
            if rng.random() < 0.1 and matcher.validate_tokens(close := self.encode(rng.choice(_CLOSERS))) == len(close):
                drawn = close
            else:
                drawn = rng.choices(allowed.tolist(), self._weights[allowed])
            for token in drawn:
                # `validate_tokens` does not count tokens towards a cap.
                if not matcher.compute_logit_bias()[token]:
                    break
                matcher.consume_token(token)
                tokens.append(token)
        return tokens

    @property
    def _weights(self):
        return _weights(self.reference)


_CLOSERS = ["\n</parameter>", "</think>", "<tool_call>"]


@cache
def _weights(tokenizer):
    texts = [tokenizer.decode([id]) for id in range(len(tokenizer))]
    is_mark = [id in tokenizer.added_tokens_decoder or text in '"}]' for id, text in enumerate(texts)]
    return np.where(is_mark, 30.0, 1.0)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
