import os

# The suite is the same on every machine: it uses no GPU, and runs the GPU's kernels in Triton's interpreter.
# Triton reads this when it is first imported. `make gpu-check` is what tests a card.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
