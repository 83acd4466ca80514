"""What every process needs to know about a model, read from its folder."""

import copy
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from shoal_proto.config_schema import resolve_aliases
from shoal_proto.errors import StartupError
from shoal_proto.limits import MAX_LOGIT_BIASES
from shoal_proto.sampling import SamplingOptions

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"

Task = Literal["generate", "embed", "classify"]

# The usual name first. The others are for models with their own code, whose aliases transformers does not declare.
_TEXT_CONFIG = "text_config", "llm_config", "language_config"
_VOCABULARY = ("vocab_size", "padded_vocab_size")
_HEADS = "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "encoder_attention_heads"
_CONTEXT = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length", "model_max_length"
_SHORT_CONTEXT = ("original_max_position_embeddings",)
# For a model whose positions have no stated end.
_UNSTATED_CONTEXT = 2048

# Decoding options of transformers' `generate` that shoal does not have, each with the value that turns it off.
_UNSUPPORTED_DECODING_OPTIONS = {
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config", "penalty_alpha", "top_h"]),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["guidance_scale", "num_beams"], 1),
}

_CLASSIFIES = re.compile(r"SequenceClassification|Reward|ForScore")
_GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration|ImageTextToText|Vision2Seq|MultimodalLM")
_EMBEDS = re.compile(r"(Model|ForMaskedLM|ForPreTraining)$")
# What follows the model's type in the names of transformers' classes.
_USUAL_CLASS = "(text)?(model|for(causallm|conditionalgeneration|maskedlm|pretraining|sequenceclassification))"


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _Config(msgspec.Struct):
    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] = {}
    is_encoder_decoder: bool = False
    # These make transformers load other files in place of the weights or of config.json.
    transformers_weights: str | None = None
    configuration_files: list[str] | None = None

    def loaders_of(self, name: str) -> list[str]:
        return [loader for loader, target in self.auto_map.items() if str(target).endswith(f".{name}")]


class _Generation(SamplingOptions, kw_only=True):
    do_sample: bool | None = None
    max_new_tokens: int | None = None
    stop_strings: str | list[str] | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None

    def defaults(self) -> dict[str, float]:
        length = {} if self.max_new_tokens is None else {"max_tokens": self.max_new_tokens}
        return self.sampling() | length | ({"temperature": 0} if self.do_sample is False else {})

    def list_stop_strings(self) -> list[str]:
        strings = [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings or []
        return list(filter(None, strings))

    def split_suppressed_tokens(self, end_tokens: frozenset[int]) -> tuple[frozenset[int], list[str]]:
        """Returns the tokens that logit biases can suppress, and the options that they cannot apply."""
        words = self.bad_words_ids or []
        # transformers does not treat an end token as a bad word.
        tokens = frozenset(self.suppress_tokens or ()) | {word[0] for word in words if len(word) == 1} - end_tokens
        if len(tokens) > MAX_LOGIT_BIASES:
            return frozenset(), [f"more than {MAX_LOGIT_BIASES:,} suppress_tokens and bad_words_ids"]
        return tokens, ["multi-token bad_words_ids"] if any(len(word) > 1 for word in words) else []


class _Module(msgspec.Struct):
    """An entry of sentence-transformers' modules.json."""

    type: str


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class ModelDescription:
    config: dict[str, Any]
    model_type: str
    vocab_size: int
    num_heads: int
    context_tokens: int
    # Less, if the model changes its rotary scaling once a text is longer than this.
    default_context_tokens: int
    # From the model's config and its generation config. The router adds the tokenizer's.
    end_tokens: frozenset[int]
    task: Task = "generate"
    takes_images: bool = False
    # A class in the model's own code that is not named after its type. Such a model may only borrow that type's name.
    own_class: str | None = None
    # What generation_config.json sets, under the names of a Request's fields.
    generation_defaults: dict[str, float] = field(default_factory=dict)
    # Its `stop_strings`, and the tokens that its `suppress_tokens` and `bad_words_ids` forbid.
    stop_strings: tuple[str, ...] = ()
    suppressed_tokens: frozenset[int] = frozenset()
    # The options that it turns on, and that shoal does not have.
    unsupported_generation_options: tuple[str, ...] = ()

    def max_length(self, max_total_tokens: int | None) -> int:
        """The most tokens that a shard must be ready for in one sequence."""
        return min(self.context_tokens, max_total_tokens or self.default_context_tokens)


def describe_model(folder: str | Path, *, fill_gaps: bool = True) -> ModelDescription:
    """A nested config may leave sizes to transformers' defaults, and only then is transformers imported.

    Without `fill_gaps` it never is, and the vocabulary and the heads of such a model may be 0.
    """
    raw = read_json(Path(folder, "config.json"))
    check_no_adapter(folder, [path.name for path in Path(folder).glob(ADAPTER_CONFIG)])
    try:
        config = msgspec.convert(raw, _Config)
        raw = resolve_aliases(raw)
        text = next((raw[name] for name in _TEXT_CONFIG if isinstance(raw.get(name), dict)), raw)
        if fill_gaps and text is not raw and not all(_size(text, names) for names in (_VOCABULARY, _HEADS, _CONTEXT)):
            text = resolve_aliases(_text_defaults(raw) | text)
        generation = _read_optional(Path(folder, "generation_config.json"), {})
        task = _task(config, msgspec.convert(_read_optional(Path(folder, "modules.json"), []), list[_Module]))
        vocab_size, num_heads = _size(text, _VOCABULARY) or _size(raw, _VOCABULARY), _size(text, _HEADS)
        context = max(_size(text, _CONTEXT), _stretched_context(text)) or _UNSTATED_CONTEXT
        end_tokens = frozenset(token for each in (raw, text, generation) for token in _end_tokens(each))
        generation_config = msgspec.convert(generation, _Generation)
        suppressed_tokens, unsupported_options = generation_config.split_suppressed_tokens(end_tokens)
        unsupported_options += [
            name for name, off in _UNSUPPORTED_DECODING_OPTIONS.items() if generation.get(name) not in (None, [], off)
        ]
        description = ModelDescription(
            config=raw,
            model_type=config.model_type,
            vocab_size=vocab_size,
            num_heads=num_heads,
            context_tokens=context,
            default_context_tokens=min(context, _short_context(text) or context),
            end_tokens=end_tokens,
            task=task,
            takes_images=task == "generate" and bool(raw.get("vision_config")) and not _images_look_ahead(raw, text),
            own_class=_own_class(config),
            generation_defaults=generation_config.defaults(),
            stop_strings=tuple(generation_config.list_stop_strings()),
            suppressed_tokens=suppressed_tokens,
            unsupported_generation_options=tuple(unsupported_options),
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder} does not describe a language model that shoal can serve: {error}") from error

    refusal = f"shoal cannot serve this {config.model_type} model"
    if config.transformers_weights not in (None, WEIGHTS_FILE, WEIGHTS_INDEX):
        raise StartupError(
            f"{refusal}: its config.json sets transformers_weights to {config.transformers_weights!r}. Rename that "
            f"file to {WEIGHTS_FILE}, or to {WEIGHTS_INDEX} if it is an index, and remove the key."
        )
    if config.configuration_files:
        raise StartupError(
            f"{refusal}: its config.json sets configuration_files. Replace config.json with the latest of those files."
        )
    if task == "generate" and config.is_encoder_decoder:
        raise StartupError(f"{refusal}: it is an encoder-decoder, which needs cross-attention.")
    if not vocab_size and (fill_gaps or text is raw):
        raise StartupError(f"{refusal}: its config.json has no vocab_size, so it is not a language model.")
    if not num_heads and (fill_gaps or text is raw):
        raise StartupError(f"{refusal}: it has no num_attention_heads, and recurrent state is not supported.")
    return description


def check_no_adapter(model: str | Path, file_names: Collection[str]) -> None:
    """transformers applies an adapter that is stored with the base weights, so those alone are a different model."""
    if ADAPTER_CONFIG in file_names:
        raise StartupError(
            f"{model} contains a PEFT adapter ({ADAPTER_CONFIG}), which shoal does not apply. Merge it with peft's "
            "merge_and_unload() and save the result to a new directory. To serve the base weights alone, or if the "
            f"adapter is already merged, use a copy of the directory without {ADAPTER_CONFIG}."
        )


def _task(config: _Config, modules: list[_Module]) -> Task:
    if any(module.type.endswith(".Pooling") for module in modules):
        return "embed"
    if not config.architectures:
        return "generate"
    name = config.architectures[0]
    # A model with its own code may be called anything, but says which of transformers' loaders it answers to.
    names = " ".join([name, *config.loaders_of(name)])
    if _CLASSIFIES.search(names):
        return "classify"
    if _GENERATES.search(names):
        return "generate"
    if _EMBEDS.search(name):
        return "embed"
    raise StartupError(f"shoal cannot serve a {name}: it serves models that generate, embed or classify whole texts.")


def _end_tokens(config: dict[str, Any]) -> list[int]:
    given = msgspec.convert(config, _Ends).eos_token_id
    return [given] if isinstance(given, int) else given or []


def _own_class(config: _Config) -> str | None:
    if not config.architectures or not config.loaders_of(name := config.architectures[0]):
        return None
    kind, plain_name = (re.sub("[^a-z0-9]", "", each.lower()) for each in (config.model_type, name))
    return None if re.fullmatch(kind.removesuffix("text") + _USUAL_CLASS, plain_name) else name


def _images_look_ahead(raw: dict[str, Any], text: dict[str, Any]) -> bool:
    """Such a model serves text alone, since attention here is causal."""
    return raw["model_type"] == "gemma3" or text.get("use_bidirectional_attention") == "vision"


def _short_context(config: dict[str, Any]) -> int:
    if "long_factor" not in (rope := _rope(config)):
        return 0
    return _size(config, _SHORT_CONTEXT) or _size(rope, _SHORT_CONTEXT)


def _stretched_context(config: dict[str, Any]) -> int:
    """Qwen's makers have users add YaRN to config.json, and leave max_position_embeddings as it was."""
    rope = _rope(config)
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return 0
    return int(_size(rope, _SHORT_CONTEXT) * msgspec.convert(rope.get("factor") or 0, float))


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    return rope if isinstance(rope, dict) else {}


def _size(config: dict[str, Any], names: tuple[str, ...]) -> int:
    return msgspec.convert(next((config[name] for name in names if config.get(name)), 0), int)


def _text_defaults(raw: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING

    if raw["model_type"] not in CONFIG_MAPPING:
        return {}
    return CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw)).get_text_config().to_dict()


def _read_optional(path: Path, default: Any) -> Any:
    return read_json(path) if path.exists() else default


def read_weights_index(folder: Path) -> dict[str, str] | None:
    """The file that holds each tensor, or None if all are in WEIGHTS_FILE."""
    if not (index := folder / WEIGHTS_INDEX).exists():
        return None
    files = read_weight_map(index)
    # Saving a model in one file, over one that had several, removes those but leaves their index.
    is_left_over = (folder / WEIGHTS_FILE).exists() and not any((folder / name).exists() for name in {*files.values()})
    return None if is_left_over else files


def read_weight_map(index: Path) -> dict[str, str]:
    try:
        return msgspec.convert(read_json(index), _Index).weight_map
    except msgspec.ValidationError as error:
        raise StartupError(f"Cannot read {index}: {error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
