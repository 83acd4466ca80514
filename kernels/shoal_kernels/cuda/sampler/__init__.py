"""Sort-free sampling in two kernels, with no host synchronization.

`summarize_chunks` splits each row of logits among programs, which reduce every chunk of tokens to a few numbers.
`select_tokens` has one program for each row, and reads only the chunks that those summaries cannot exclude. Chunk
boundaries and summation orders depend on the vocabulary size alone, so a row's result is the same in any batch.
"""

from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal_kernels.backend import Rows
from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.sampler.layout import CHUNK_FLOATS, SPLIT_CHUNKS, SPLIT_TOKENS
from shoal_kernels.cuda.sampler.selection import select_tokens
from shoal_kernels.cuda.sampler.summaries import summarize_chunks
from shoal_kernels.sampling import Choices, SamplingTable


def launch_sampler(
    card: Card, scratch: Tensor, logits: Tensor, rows: Rows, table: SamplingTable, tokens: Tensor, out: Choices
) -> None:
    row_count, vocab_size = logits.shape
    split_count = cdiv(vocab_size, SPLIT_TOKENS.value)
    chunk_count = split_count * SPLIT_CHUNKS.value
    sequences = rows.slots, rows.positions, table.settings, table.keys, tokens, tokens.stride(0)
    inputs = logits, logits.stride(0), vocab_size, *sequences, scratch
    biases = table.bias_tokens, table.bias_values, table.bias_values.stride(0)
    masks = table.mask_offsets, table.masks, table.masks.stride(0)
    outputs = out.ids, out.logprobs, out.logprobs.stride(0)
    max_rows = len(scratch) // (chunk_count * CHUNK_FLOATS.value)
    for first_row in range(0, row_count, max_rows):
        launch_rows = min(max_rows, row_count - first_row)
        card.launch(summarize_chunks, (split_count, launch_rows), first_row, *inputs, *biases, *masks, num_warps=4)
        card.launch(
            select_tokens,
            (launch_rows,),
            *(first_row, *inputs, *outputs),
            CHUNKS=next_power_of_2(chunk_count),
            num_warps=8,
            # With 128 registers, two programs fit on one multiprocessor. More chunks would spill.
            maxnreg=128 if chunk_count <= 1024 else 255,
        )
