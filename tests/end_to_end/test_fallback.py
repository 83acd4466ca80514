"""Real models with no native family, through the launcher, against transformers."""

import base64
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from server import serving
from tiny_transformers import drawing, file_of, save_tiny_llava
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

GPT2, SMOLVLM = "openai-community/gpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def ask(server, question, *pictures, **options):
    urls = [f"data:image/png;base64,{base64.b64encode(file_of(picture)).decode()}" for picture in pictures]
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": question}]
    options = {"max_tokens": 12, "temperature": 0, "logprobs": True} | options
    return client_of(server).chat.completions.create(
        model="any", messages=[{"role": "user", "content": content}], **options
    )


def logprobs_of(reply):
    return [token.logprob for token in reply.choices[0].logprobs.content]


@pytest.mark.slow
def test_images_in_a_crowd_in_the_cache_and_after_a_crash(tmp_path):
    save_tiny_llava(tmp_path)
    red, blue = (drawing("ellipse", colour) for colour in ("red", "blue"))
    questions = [("Which?", red, blue), ("Which?", blue, red), ("Which?", red, red), ("An <image> in words",)]
    with serving("--max-batch-prefill-tokens", 16, "--kv-cache-memory", "100KiB", model=tmp_path) as server:
        alone = [logprobs_of(ask(server, *question)) for question in questions]
        assert len(set(map(tuple, alone))) == len(questions)
        # The cache holds only two of these at once.
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda question: logprobs_of(ask(server, *question)), 2 * questions)) == 2 * alone

        options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
        whole = ask(server, *questions[0], **options)
        assert ask(server, *questions[0]).usage.prompt_tokens_details.cached_tokens > 50
        stream, logprobs = ask(server, *questions[0], stream=True, **options), []
        pid = server.json("/info")["shards"][0]["pid"]
        for chunk in stream:
            if chunk.choices and chunk.choices[0].logprobs:
                if not logprobs:
                    os.kill(pid, signal.SIGKILL)
                logprobs += [token.logprob for token in chunk.choices[0].logprobs.content]
        assert logprobs == logprobs_of(whole)
        assert server.json("/info")["shards"][0]["pid"] != pid


@pytest.mark.slow
def test_gpt2():
    tokenizer, model = AutoTokenizer.from_pretrained(GPT2), AutoModelForCausalLM.from_pretrained(GPT2)
    prompts = ["The capital of France is", "def add(a, b):", "Once upon a time, in a village by the sea, " * 9]
    with serving(model=GPT2) as server:
        assert server.json("/info")["model_impl"] == "transformers"
        reply = client_of(server).completions.create(
            model="any", prompt=prompts, max_tokens=24, temperature=0, logprobs=0
        )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        text, logprobs = own_answer(model, tokenizer, tokenizer(prompt, return_tensors="pt"), 24)
        assert choice.text == text
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.slow
def test_smolvlm():
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    # Wide, so that each is five tiles and not seventeen.
    circle, square = drawing("ellipse", "red", (512, 128)), drawing("rectangle", "blue", (512, 128))
    questions = [("What colour is the shape?", circle), ("What is in the second image?", circle, square), ("Hello!",)]
    with serving(model=SMOLVLM) as server, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda question: ask(server, *question), questions))
    assert "red" in replies[0].choices[0].message.content.lower()
    for (question, *pictures), reply in zip(questions, replies, strict=True):
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=pictures or None, return_tensors="pt")
        text, logprobs = own_answer(model, processor.tokenizer, inputs, 12)
        print(repr(text), max(abs(ours - own) for ours, own in zip(logprobs_of(reply), logprobs, strict=False)))
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        assert reply.choices[0].message.content.strip() == text.strip()
        assert logprobs_of(reply) == pytest.approx(logprobs[: len(logprobs_of(reply))], abs=0.15)


def own_answer(model, tokenizer, inputs, max_tokens):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=max_tokens, **options)
    text = tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text, torch.cat(output.logits).log_softmax(1).max(1).values.tolist()
