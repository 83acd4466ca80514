"""The checkpoint tensors that a transformers model does not need."""

import re
from collections.abc import Callable

from shoal_shard.fallback.stored import StoredModules

# The heads of pretraining and of other tasks, in a checkpoint that embeds or classifies.
_OTHER_TASK_HEAD = re.compile(
    r"(^|\.)pooler\.|^(cls|(lm_)?head|embed_out|(lm_|mask_)?predictions|vocab_(transform|layer_norm|projector))\."
)


def build_ignore_predicate(stored: StoredModules) -> Callable[[str], bool]:
    """The predicate takes a tensor's name in the files."""
    model, task = stored.skeleton, stored.files.description.task
    renamed = getattr(stored.plan.checkpoint, "renamed", {})
    patterns = [
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    # transformers computes these from the config, and does not load them.
    buffer_names = {name for name, _ in model.named_buffers(remove_duplicate=False)} - model.state_dict().keys()
    base_prefix = f"{model.base_model_prefix}."
    has_base_prefix = any(name.startswith(base_prefix) for name in renamed)

    def is_ignorable(stored_name: str) -> bool:
        names = stored_name, renamed[stored_name], stored_name.removeprefix(base_prefix), base_prefix + stored_name
        if not buffer_names.isdisjoint(names) or any(re.search(each, name) for each in patterns for name in names[:2]):
            return True
        # An embedding is the base model's output, so nothing outside the base model affects it.
        if task == "embed" and has_base_prefix and not stored_name.startswith(base_prefix):
            return True
        return task != "generate" and bool(_OTHER_TASK_HEAD.search(stored_name))

    return is_ignorable
