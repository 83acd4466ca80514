"""Writes the tiny checkpoints beside this file, each with its format's own library.

    python make_checkpoints.py [NAME...]

Run it in an environment of its own, since these libraries bring many others. The files came from gptqmodel 7.7.0,
autoawq 0.2.9, compressed-tensors 0.21.0, bitsandbytes 0.51.0 and transformers 5.27.1, on torch 2.13.0 for the CPU.
`compressed-tensors-act-order` needs a release that still writes that layout, and came from 0.12.2.

Beside each checkpoint, `oracle.safetensors` holds the library's own dequantized weights in float32, each multiplied by
`probe`. That is a hundredth of their size, and one wrong code still shows.
"""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM

FOLDER = Path(__file__).parent / "checkpoints"


def probe(inputs):
    return (1 + torch.arange(inputs) / inputs) * (-1) ** torch.arange(inputs)


def tiny_llama(dtype):
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 64}
    config = LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.15)
    return model.to(dtype)


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def copied(tensors):
    return {name: tensor.clone().contiguous() for name, tensor in tensors.items()}


def each_linear(model, convert):
    """The model's tensors and dequantized weights. `convert` gives both for one linear layer."""
    tensors, weights = model.state_dict(), {}
    for name, linear in linears(model).items():
        del tensors[f"{name}.weight"]
        own, weights[name] = convert(linear)
        tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
    return tensors, weights


def gptq(**options):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, model = QuantizeConfig(act_group_aware=False, offload_to_disk=False, **options), tiny_llama(torch.float16)
    # Modules with the same inputs see the same activations, and so get the same order.
    activations = {size: torch.randn(1, 256, size) * torch.rand(size).add(0.2) for size in (64, 96)}

    def convert(linear):
        # A row with no negative weight has the zero point 0, which the first version of the format wraps around.
        linear.weight[3].abs_()
        solver = GPTQ(linear, config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(activations[linear.in_features], None)
        linear.weight.data, scales, zeros, groups, *_ = solver.quantize()
        sizes = linear.in_features, linear.out_features
        packed = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, *sizes)
        packed.pack_original(linear, scales, zeros, groups)
        packed._init_wf_unsqueeze_buffers()
        stored_scales, packed.scales = packed.scales, packed.scales.float()
        weight, packed.scales = packed.dequantize_weight().T, stored_scales
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}, weight

    return model, {key: value for key, value in config.to_dict().items() if key != "meta"}, *each_linear(model, convert)


def awq():
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, settings = tiny_llama(torch.float16), SimpleNamespace(w_bit=4, group_size=32, zero_point=True)

    def convert(linear):
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T

    return model, AwqConfig(q_group_size=32).to_transformers_dict(), *each_linear(model, convert)


def compressed_tensors(*groups):
    """Each group is a pattern of module names, the weights' arguments, and perhaps the activations'."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model, weights = tiny_llama(torch.bfloat16), {}
    schemes = {
        f"group_{index}": {"targets": [f"re:.*({names})_proj"], "weights": args, "input_activations": (*more, None)[0]}
        for index, (names, args, *more) in enumerate(groups)
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for name, linear in linears(model).items():
        if not hasattr(linear, "quantization_scheme"):
            continue
        args, weight, order = linear.quantization_scheme.weights, linear.weight.data, {}
        if args.actorder == "group":
            columns = torch.randperm(linear.in_features, generator=torch.Generator().manual_seed(0))
            linear.weight_g_idx.data = (columns.argsort() // args.group_size).int()
            weight, order = weight[:, columns], {"g_idx": linear.weight_g_idx}
        height, width = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
        blocks = weight.view(height, len(weight) // height, width, -1)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        linear.weight_scale.data = scale.to(weight.dtype).view_as(linear.weight_scale)
        linear.weight_zero_point.data = zero.view_as(linear.weight_zero_point)
        # On values that are quantized already, the library's rounding gives the same codes in any precision.
        arguments = linear.weight_scale.data.float(), linear.weight_zero_point.data, args
        weights[name] = fake_quantize(linear.weight.data.float(), *arguments, **order)
        linear.weight.data = weights[name].clone()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    config = {"quant_method": "compressed-tensors"} | compressor.quantization_config.model_dump(mode="json")
    return model, config, model.state_dict(), weights


def fp8(block):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, config = tiny_llama(torch.bfloat16), FineGrainedFP8Config(weight_block_size=block)
    owner = SimpleNamespace(quantization_config=config)

    def convert(linear):
        codes, scales = Fp8Quantize(owner).convert({"linear.weight": linear.weight.data}).values()
        return {"weight": codes, "weight_scale_inv": scales}, Fp8Dequantize(owner)._dequantize_one(codes, scales)

    return model, config.to_dict(), *each_linear(model, convert)


def bitsandbytes_4bit(kind, nested):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    model = tiny_llama(torch.bfloat16)

    def convert(linear):
        packed = Linear4bit(linear.in_features, linear.out_features, False, compress_statistics=nested, quant_type=kind)
        packed.load_state_dict(linear.state_dict())
        tensors, state = copied(packed.to("cpu").state_dict()), packed.weight.quant_state
        state.dtype = torch.float32
        return tensors, dequantize_4bit(packed.weight.data, state)

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested)
    return model, config.to_dict(), *each_linear(model, convert)


def bitsandbytes_8bit():
    from bitsandbytes.functional import int8_vectorwise_dequant
    from bitsandbytes.nn import Linear8bitLt

    model = tiny_llama(torch.float16)

    def convert(linear):
        packed = Linear8bitLt(linear.in_features, linear.out_features, False, has_fp16_weights=False)
        packed.load_state_dict(linear.state_dict())
        tensors = packed.to("cpu").state_dict()
        return tensors, int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])

    return model, BitsAndBytesConfig(load_in_8bit=True).to_dict(), *each_linear(model, convert)


ALL = "q|k|v|o|gate|up|down"
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8, FP8 = {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "type": "float"}
BY_TOKEN = {"strategy": "token", "dynamic": True}
RECIPES = {
    "gptq-4bit": partial(gptq, bits=4, group_size=32, sym=True, desc_act=False),
    "gptq-4bit-act-order": partial(gptq, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq-8bit-v2": partial(gptq, bits=8, group_size=64, sym=False, desc_act=False, format="gptq_v2"),
    "awq": awq,
    "compressed-tensors-w4a16": partial(compressed_tensors, (ALL, INT4)),
    "compressed-tensors-act-order": partial(compressed_tensors, (ALL, INT4 | {"actorder": "group"})),
    "compressed-tensors-fp8": partial(
        compressed_tensors,
        ("q|k|v", FP8 | {"strategy": "tensor"}, FP8 | BY_TOKEN),
        ("o|down", FP8 | {"strategy": "block", "block_structure": [16, 32]}, FP8 | BY_TOKEN),
        ("gate|up", FP8 | {"strategy": "channel"}, FP8 | BY_TOKEN),
    ),
    # Keys stay dense, and the gate shares no layout with the projection beside it.
    "compressed-tensors-mixed": partial(
        compressed_tensors,
        ("q|gate", INT4 | {"symmetric": False}),
        ("v", INT8),
        ("up", INT8, BY_TOKEN),
        ("o", INT8 | {"symmetric": False}, BY_TOKEN),
        ("down", INT4 | {"num_bits": 8, "symmetric": False}),
    ),
    "fp8-blocks": partial(fp8, (32, 32)),
    "bitsandbytes-nf4-nested": partial(bitsandbytes_4bit, "nf4", nested=True),
    "bitsandbytes-fp4": partial(bitsandbytes_4bit, "fp4", nested=False),
    "bitsandbytes-int8": bitsandbytes_8bit,
}


def write(name):
    model, quantization_config, tensors, weights = RECIPES[name]()
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    config = model.config.to_diff_dict() | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
    del tensors["lm_head.weight"]
    save_file(copied(tensors), folder / "model.safetensors")
    products = {module: weight.float() @ probe(weight.shape[1]) for module, weight in weights.items()}
    save_file(products, folder / "oracle.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        write(name)
