"""How a model embeds or classifies, read from the files that sentence-transformers and transformers save."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import msgspec

from shoal_proto.errors import StartupError
from shoal_proto.model import ModelDescription, read_json
from shoal_proto.settings import Settings

T = TypeVar("T")
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# The token type that marks a prompt's tokens where pooling leaves them out. The model sees them as type 0.
PROMPT_TYPE = 255

# Older files have a flag for each mode. Several modes are laid side by side in this order.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ENCODER_CONFIG_PATTERN = "sentence_*_config.json"
# Keys of that file, whose entries sentence-transformers passes to transformers' `from_pretrained`.
_LOADER_ARGUMENT_GROUPS = (
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
)
_HARMLESS_LOADER_ARGUMENTS = {
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "use_cache"),
    *("padding_side", "use_fast"),
}
# These number their positions from just after the padding token's id, and so lose some.
_OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "data2vec-text"),
    *("mpnet", "longformer", "luke", "ibert", "xmod"),
}


class Stage(msgspec.Struct, frozen=True):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Pooling(msgspec.Struct):
    pooling_mode: Mode | list[Mode] = []
    include_prompt: bool = True


class _Encoder(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] = {}
    query_expansion: None = None


class _Whole(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class _Head(msgspec.Struct):
    architectures: list[str]
    id2label: dict[int, str | int] | None = None
    num_labels: int | None = None
    problem_type: str | None = None
    sentence_transformers: _Whole = msgspec.field(default_factory=_Whole)
    sbert_ce_default_activation_function: str | None = None


class _Tokenizer(msgspec.Struct):
    model_max_length: float | None = None


@dataclass(frozen=True, kw_only=True)
class PoolingDescription:
    # The longest text that the model has positions for, and the longest that its makers mean it for.
    max_tokens: int
    usual_max_tokens: int
    lowers_case: bool
    prompts: dict[str, str]
    default_prompt: str

    # Of a model that embeds.
    modes: Sequence[Mode] = ("mean",)
    pools_prompt: bool = True
    stages: Sequence[Stage] = ()
    dimensions: int | None = None

    # Of a model that classifies.
    labels: Sequence[str] = ()
    problem_type: str | None = None
    # Whether a relevance score is the sigmoid of the logit, or the logit itself.
    squashes_scores: bool = True

    @property
    def normalizes(self) -> bool:
        return bool(self.stages) and self.stages[-1].kind == "Normalize"

    def input_limit(self, settings: Settings) -> int:
        """The most tokens that one text may have."""
        if (asked := settings.max_input_tokens or settings.max_total_tokens) and asked > self.max_tokens:
            flag = "--max-input-tokens" if settings.max_input_tokens else "--max-total-tokens"
            raise StartupError(f"{flag} is {asked}, but the model has positions for {self.max_tokens} tokens.")
        return asked or self.usual_max_tokens


def describe_pooling(folder: str | Path, model: ModelDescription) -> PoolingDescription:
    """For a model whose task is not `generate`."""
    encoder = _read_encoder_config(Path(folder))
    whole = read_config(Path(folder, "config_sentence_transformers.json"), _Whole)
    tokenizer = read_config(Path(folder, "tokenizer_config.json"), _Tokenizer)
    max_tokens = model.context_tokens
    if model.model_type in _OFFSET_POSITIONS:
        max_tokens -= (model.config.get("pad_token_id") or 1) + 1
    prompts = {name: prompt or "" for name, prompt in whole.prompts.items()}
    stages = _stages(Path(folder))
    return PoolingDescription(
        max_tokens=max_tokens,
        usual_max_tokens=int(min(max_tokens, encoder.max_seq_length or tokenizer.model_max_length or max_tokens)),
        lowers_case=encoder.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(whole.default_prompt_name or "", ""),
        **(_embedding(Path(folder), stages, whole) if model.task == "embed" else _head(Path(folder), stages, whole)),
    )


def read_config(path: Path, kind: type[T]) -> T:
    """A missing file counts as an empty one."""
    try:
        return msgspec.convert(read_json(path) if path.exists() else {}, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"Cannot read {path}: {error}") from error


def _read_encoder_config(directory: Path) -> _Encoder:
    # Early versions of sentence-transformers named the file after the model type.
    paths = [directory / "sentence_bert_config.json", *sorted(directory.glob(ENCODER_CONFIG_PATTERN))]
    if not (path := next(filter(Path.exists, paths), None)):
        return _Encoder()
    encoder, raw = read_config(path, _Encoder), read_json(path)
    if "message" in encoder.modality_config or encoder.processing_kwargs:
        raise StartupError(
            f"{path.name} sends texts through a chat template or sets processing_kwargs, and shoal can do neither."
        )
    for group in _LOADER_ARGUMENT_GROUPS:
        for name, value in (raw.get(group) or {}).items():
            if name == "model_max_length":
                encoder.max_seq_length = value
            elif name not in _HARMLESS_LOADER_ARGUMENTS:
                raise StartupError(f"{path.name} sets {group}.{name}, which shoal does not apply.")
    return encoder


def _stages(folder: Path) -> list[Stage]:
    """The modules that follow the transformer."""
    if not (listing := folder / "modules.json").exists():
        return []
    stages = read_config(listing, list[Stage])
    if not stages or (stages[0].kind, stages[0].path) != ("Transformer", ""):
        raise StartupError(f"{listing} must start with a plain Transformer module, kept in the model's own folder.")
    for stage in stages[1:]:
        if PurePosixPath(stage.path).name != stage.path or stage.path == "..":
            raise StartupError(f"{listing} names the folder {stage.path!r}, which is not one of the model's.")
    return stages[1:]


def _embedding(folder: Path, stages: list[Stage], whole: _Whole) -> dict[str, Any]:
    if not stages:
        return {}
    _refuse_others(stages[:1], "Pooling")
    _refuse_others(stages[1:], "Dense", "LayerNorm", "Normalize", "Dropout")
    file = folder / stages[0].path / "config.json"
    flags, pooling = read_json(file), read_config(file, _Pooling)
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    return {
        "modes": modes or [mode for flag, mode in _MODE_FLAGS.items() if flags.get(flag)] or ["mean"],
        "pools_prompt": pooling.include_prompt,
        "stages": [stage for stage in stages[1:] if stage.kind != "Dropout"],
        "dimensions": whole.truncate_dim,
    }


def _head(folder: Path, stages: list[Stage], whole: _Whole) -> dict[str, Any]:
    _refuse_others(stages)
    head = read_config(folder / "config.json", _Head)
    names = head.id2label or {}
    num_labels = len(names) or head.num_labels or (1 if "Reward" in head.architectures[0] else 2)
    activation = (
        whole.activation_fn or head.sentence_transformers.activation_fn or head.sbert_ce_default_activation_function
    )
    if activation and not activation.endswith((".Sigmoid", ".Identity")):
        raise StartupError(f"The model's scores go through {activation}, but shoal has only Sigmoid and Identity.")
    return {
        "labels": [str(names.get(index, f"LABEL_{index}")) for index in range(num_labels)],
        "problem_type": head.problem_type,
        "squashes_scores": not activation or activation.endswith(".Sigmoid"),
    }


def _refuse_others(stages: list[Stage], *kinds: str) -> None:
    for stage in stages:
        if stage.kind not in kinds:
            raise StartupError(f"modules.json has a {stage.type} module, which shoal cannot run in that place.")
