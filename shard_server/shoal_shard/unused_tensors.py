"""After loading, checks that every tensor of a checkpoint was read or cannot affect the output."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection

from shoal_proto.errors import StartupError
from shoal_shard.checkpoint import Checkpoint, split_tensor_name
from shoal_shard.quantization.plan import Plan
from shoal_shard.stored import ModelFiles

_HARMLESS_PATTERNS = (
    # Buffers that older versions of transformers saved, and that are computed from the config.
    r"(inv_freq|cos_cached|sin_cached|position_ids)$|(attn|attention)\.(masked_bias|causal_mask)$",
    # Scales of activations and of the KV cache, which are not quantized.
    r"(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$",
    # Metadata of compressed-tensors and of Transformer Engine.
    r"(weight_shape|_extra_state)$",
    # Multi-token prediction modules.
    r"mtp[._]",
    # Heads that only consume the hidden states, for another task.
    r"(score|v_head|value_head|medusa_head|multiple_choice_head|cls\.seq_relationship|vision_model\.head)\.",
)
_HARMLESS_NAME = re.compile(rf"(^|\.)({'|'.join(_HARMLESS_PATTERNS)})")
# Encoders of other modalities, and their projections into the language model.
_TOWER_PREFIX = re.compile(
    r"(.*?\.)??((vision|audio)_(tower|model|encoder)|visual|embed_(vision|audio)|(multi_modal|mm)_projector)\."
)
_LAYER_PREFIX = re.compile(r".*?\blayers\.(\d+)\.")
# Older GPTQ and compressed-tensors versions save these even if the model has none.
_HARMLESS_IF_ZERO = ".bias", ".weight_zero_point"
_MAX_LISTED_NAMES = 5


def check_tensors_read(files: ModelFiles, plan: Plan, is_ignorable: Callable[[str], bool]) -> None:
    """Call once this rank has loaded its weights. `is_ignorable` accepts further names that the loader did not need."""
    if files.is_dummy:
        return
    checkpoint = files.checkpoint
    if not (unread := set(checkpoint) - checkpoint.read_names):
        return
    if files.settings.expert_parallel:
        unread -= _find_other_ranks_tensors(plan, checkpoint.read_names)
    unread -= _find_unused_tower_tensors(unread, checkpoint.read_names)
    mtp_layers = _get_mtp_layers(files)
    unused = sorted(
        name
        for name in unread
        if not (_HARMLESS_NAME.search(name) or is_ignorable(name) or _is_zero_offset(checkpoint, name))
        and not ((layer := _LAYER_PREFIX.match(name)) and int(layer[1]) in mtp_layers)
    )
    if unused:
        omitted_count = len(unused) - _MAX_LISTED_NAMES
        listing = ", ".join(unused[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
        raise StartupError(
            f"The checkpoint in {files.folder} has tensors that its {files.description.model_type} model does not "
            f"use: {listing}. Ignoring them could change the output. Check that config.json belongs to these weights, "
            "or remove the tensors if they are not needed."
        )


def _find_other_ranks_tensors(plan: Plan, read_names: Collection[str]) -> set[str]:
    """A planned module of which nothing was read is another rank's expert, and that rank checks it."""
    names_by_module = defaultdict(set)
    for name in plan.checkpoint:
        names_by_module[split_tensor_name(name)[0]].add(plan.checkpoint.get_stored_name(name))
    groups = (names_by_module[module] for module in plan.module_names)
    return {name for names in groups if names.isdisjoint(read_names) for name in names}


def _find_unused_tower_tensors(unread: Collection[str], read_names: Collection[str]) -> set[str]:
    used_prefixes = {tower[0] for name in read_names if (tower := _TOWER_PREFIX.match(name))}
    return {name for name in unread if (tower := _TOWER_PREFIX.match(name)) and tower[0] not in used_prefixes}


def _get_mtp_layers(files: ModelFiles) -> range:
    """DeepSeek and GLM number their multi-token prediction layers after the decoder's."""
    config = files.description.config.get("text_config") or files.description.config
    first = config.get("num_hidden_layers") or 0
    return range(first, first + (config.get("num_nextn_predict_layers") or config.get("num_mtp_layers") or 0))


def _is_zero_offset(checkpoint: Checkpoint, name: str) -> bool:
    if not name.endswith(_HARMLESS_IF_ZERO):
        return False
    return not checkpoint.read(name, checkpoint.shape(name), (), [str(checkpoint.stored_as(name))]).float().any()
