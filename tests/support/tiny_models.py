"""Tiny random models that transformers builds and saves."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# An odd vocabulary, and heads that two, three or four shards split unevenly.
TINY_LLAMA = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save_tiny_llama(folder, dtype=torch.float32, max_shard_size="1GB", **options):
    return save_tiny_model(folder, "llama", dtype, max_shard_size, **options)


def save_tiny_model(folder, model_type, dtype=torch.float32, max_shard_size="1GB", **options):
    """Returns the saved model in float32. Its weights are large enough that any wrong detail changes the logits."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY_LLAMA | options)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        # Gemma adds the 1 to its norms' weights itself.
        parameter.normal_("norm" in name and "gemma" not in model_type, 0.15)
        parameter.copy_(parameter.to(dtype))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    for name, buffer in model.float().named_buffers():
        buffer.copy_(buffers[name])
    return model
