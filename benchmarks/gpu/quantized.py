"""`--quantize` through the launcher: the answers of the rounded weights, and speeds."""

import torch
from gpu.answers import check_server, requests_for
from gpu.speeds import measure_served


def check(bench):
    name, watched, crowd = requests_for(bench)
    for form in bench.quantized_forms:
        check_server(bench, name, bench.transformers_model(name, torch.float32, form), watched, crowd, quantize=form)
    torch.cuda.empty_cache()
    has_fp8 = not bench.rehearsal and torch.cuda.get_device_capability() >= (8, 9)
    for form in [*bench.quantized_forms, *["fp8"] * has_fp8]:
        measure_served(bench, bench.large_models[0], form)
