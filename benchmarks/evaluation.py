"""Score a model with lm-eval, through a running server and through lm-eval's own transformers back end.

    .venv-clients/bin/python benchmarks/evaluation.py http://127.0.0.1:3000 [--items 64] [--batch-size 16]

`make test-clients` makes that environment. The tasks are local files, made from Python's manual: one for each kind of
request that lm-eval sends. Prints one JSON line for each. Times leave out loading the model, on both sides.
"""

import argparse
import json
import os
import random
import tempfile
import time
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager, get_task_dict

TASKS = {
    "endings": {
        "output_type": "multiple_choice",
        "doc_to_text": "passage",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "page",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "copying": {
        "output_type": "generate_until",
        "doc_to_text": "Text: {{passage}}\n\nThe same text again: {{start}}",
        "doc_to_target": "rest",
        "generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": 80},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [r"\s"]}],
    },
}


def make_items(count: int) -> list[dict[str, object]]:
    words, rng = "\n".join(topics.values()).split(), random.Random(0)

    def text(start: int, length: int) -> str:
        return " ".join(words[start : start + length])

    items = []
    for _ in range(count):
        start, *others = (rng.randrange(len(words) - 200) for _ in range(4))
        endings = [text(other, 10) for other in others]
        endings.insert(right := rng.randrange(4), text(start + 30, 10))
        parts = {"passage": text(start, 30), "start": text(start, 5), "rest": text(start + 5, 25)}
        items.append(parts | {"endings": endings, "right": right, "page": text(start, 150)})
    return items


def write_tasks(folder: Path, num_items: int) -> None:
    data = folder / "items.jsonl"
    data.write_text("".join(json.dumps(item) + "\n" for item in make_items(num_items)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | source | task))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--items", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16, help="of both back ends")
    args = parser.parse_args()
    with urllib.request.urlopen(f"{args.url}/info") as reply:
        info = json.load(reply)
    model, url = info["model_id"], f"{args.url}/v1/completions"
    backends = {
        "shoal": LocalCompletionsAPI(model=model, base_url=url, batch_size=args.batch_size),
        "transformers": HFLM(
            model, dtype=info["dtype"], device=info["shards"][0]["device"], batch_size=args.batch_size
        ),
    }

    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), args.items)
        manager = TaskManager(include_path=folder, include_defaults=False)
        for name, task in TASKS.items():
            metric = task["metric_list"][0]["metric"]
            row = {"task": name, "metric": metric}
            for side, backend in backends.items():
                loaded = get_task_dict([name], manager)
                started = time.perf_counter()
                results = evaluate(backend, loaded, bootstrap_iters=0)["results"]
                row[f"{side}_s"] = round(time.perf_counter() - started, 2)
                row[side] = round(float(results[name][f"{metric},none"]), 5)
            print(json.dumps(row | {"speed_up": round(row["transformers_s"] / row["shoal_s"], 2)}), flush=True)


if __name__ == "__main__":
    main()
