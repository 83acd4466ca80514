"""vLLM's side of offline.py, which runs it in vLLM's environment: offline_vllm.py MODEL PROMPTS.jsonl RESULT.json"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams


def main(model: str, prompts_file: str, result_file: str) -> None:
    rows = [json.loads(line) for line in Path(prompts_file).read_bytes().splitlines()]
    conversations = [row.pop("messages") for row in rows]
    llm = LLM(model, dtype="bfloat16", max_model_len=8192)
    # Its first request compiles, which shoal does while loading.
    llm.chat([{"role": "user", "content": "Say hello."}], SamplingParams(max_tokens=8, temperature=0), use_tqdm=False)
    started = time.perf_counter()
    results = llm.chat(conversations, [SamplingParams(**row) for row in rows], use_tqdm=False)
    seconds = time.perf_counter() - started
    answers = [
        {
            "text": each.outputs[0].text,
            "prompt_tokens": len(each.prompt_token_ids),
            "completion_tokens": len(each.outputs[0].token_ids),
        }
        for each in results
    ]
    Path(result_file).write_text(json.dumps({"seconds": seconds, "rows": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
