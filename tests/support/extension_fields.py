"""The request fields that vLLM 0.36 and TGI 3 add, each with a value other than its default.

Neither server is a test dependency, so the names were read from their request types.
"""

_SCHEMA = {"type": "object"}

_VLLM_SAMPLING = {
    "cache_salt": "salt",
    "ec_transfer_params": {"a": 1},
    "kv_transfer_params": {"do_remote_decode": True},
    "min_tokens": 2,
    "mm_payload": "none",
    "return_mm_kwargs": False,
    "temperature": 0.5,
    "top_k": 2,
    "top_p": 0.5,
    "vllm_xargs": {"a": 1},
    "watermarking": True,
}
_VLLM_OPENAI = _VLLM_SAMPLING | {
    "frequency_penalty": 0.5,
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "logit_bias": {"7": 1},
    "min_p": 0.5,
    "presence_penalty": 0.5,
    "priority": 1,
    "repetition_penalty": 1.5,
    "request_id": "mine",
    "seed": 2,
    "session_id": "mine",
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "stop": ["a"],
    "stop_token_ids": [7],
    "structured_outputs.choice": ["a"],
    "structured_outputs.disable_additional_properties": True,
    "structured_outputs.disable_any_whitespace": True,
    "structured_outputs.grammar": 'root ::= "a"',
    "structured_outputs.json": _SCHEMA,
    "structured_outputs.json_object": True,
    "structured_outputs.regex": "a",
    "structured_outputs.structural_tag": "{}",
    "structured_outputs.whitespace_pattern": " ",
    "thinking_token_budget": 0,
}
_VLLM_CHOICES = _VLLM_OPENAI | {
    "allowed_token_ids": [7],
    "bad_words": ["a"],
    "length_penalty": 2,
    "logprob_token_ids": [7],
    "prompt_logprobs": 0,
    "repetition_detection": {"max_pattern_size": 2},
    "return_token_ids": True,
    "return_token_offsets": True,
    "return_tokens_as_token_ids": True,
    "return_weight_versions": True,
    "routed_experts_prompt_start": 1,
    "stream_interval": 2,
    "stream_options.continuous_usage_stats": True,
    "truncate_prompt_tokens": 2,
    "truncation_side": "right",
    "use_beam_search": True,
    # Those of earlier versions.
    "guided_choice": ["a"],
    "guided_decoding_backend": "xgrammar",
    "guided_grammar": 'root ::= "a"',
    "guided_json": _SCHEMA,
    "guided_regex": "a",
    "guided_whitespace_pattern": " ",
    "logits_processors": ["a"],
    "structural_tag": "{}",
}
_VLLM_MEDIA = {"media_io_kwargs": {"image": {"a": 1}}, "mm_processor_kwargs": {"a": 1}}
_VLLM_TEMPLATE = {"chat_template": "a", "chat_template_kwargs": {"mood": "calm"}, "continue_final_message": True}
_VLLM_POOLING = _VLLM_MEDIA | {
    "add_special_tokens": False,
    "cache_salt": "salt",
    "padding": "max_length",
    "priority": 1,
    "request_id": "mine",
    "truncate_prompt_tokens": 3,
    "truncation_side": "left",
    "use_activation": False,
    "user": "me",
}
_VLLM_POOLING_CHAT = _VLLM_TEMPLATE | {"add_generation_prompt": True, "messages": [{"role": "user", "content": "Hi"}]}
_VLLM_CHAT_PROMPT = (
    _VLLM_MEDIA
    | _VLLM_TEMPLATE
    | {"add_generation_prompt": False, "add_special_tokens": True, "documents": [{"text": "a"}]}
)
_CHAT_REASONING = {"include_reasoning": False, "reasoning.exclude": True, "reasoning.max_tokens": 2}

EXTENSION_FIELDS = {
    "/v1/chat/completions": _VLLM_CHOICES
    | _VLLM_CHAT_PROMPT
    | _CHAT_REASONING
    | {"echo": True, "return_prompt_text": True, "thinking.display": "omitted", "tool_prompt": "Pick one."},
    "/v1/completions": _VLLM_CHOICES
    | {"add_special_tokens": False, "prompt_embeds": "AA==", "response_format": {"type": "json_object"}},
    "/v1/responses": _VLLM_OPENAI
    | _VLLM_MEDIA
    | _CHAT_REASONING
    | {
        "chat_template_kwargs": {"mood": "calm"},
        "enable_response_messages": True,
        "previous_input_messages": [{"role": "user"}],
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    },
    "/v1/messages": _VLLM_SAMPLING
    | {"chat_template_kwargs": {"mood": "calm"}, "include_reasoning": False, "return_token_ids": True},
    "/v1/embeddings": _VLLM_POOLING
    | _VLLM_POOLING_CHAT
    | {"embed_dtype": "float16", "endianness": "big", "normalize": True},
    "/v1/rerank": _VLLM_POOLING
    | {
        "chat_template_kwargs": {"mood": "calm"},
        "instruction": "Rank.",
        "max_chunks_per_doc": 2,
        "max_tokens_per_doc": 2,
        "max_tokens_per_query": 2,
        "rank_fields": ["title"],
        "return_documents": True,
        "top_n": 1,
    },
    "/classify": _VLLM_POOLING | _VLLM_POOLING_CHAT,
    "/tokenize": {"add_special_tokens": False, "model": "any", "return_token_strs": True},
    "/chat_tokenize": _VLLM_CHAT_PROMPT | {"model": "any", "return_token_strs": True},
    "/": {"cache_salt": "salt", "parameters.min_p": 0.5, "parameters.presence_penalty": 0.5},
}
