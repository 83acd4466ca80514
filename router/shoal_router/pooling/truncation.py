"""Truncates an encoded text or pair as the tokenizer's `longest_first` strategy does.

The tokenizer's own truncation is a setting shared by all threads, so it cannot take a length from each request.
"""

from itertools import compress

from tokenizers import Encoding


def truncate_encoding(encoding: Encoding, max_tokens: int) -> tuple[list[int], list[int]]:
    """The token ids and type ids. Each text loses its end, and the special tokens around the texts are kept."""
    if len(encoding) <= max_tokens:
        return encoding.ids, encoding.type_ids
    sequence_ids = encoding.sequence_ids
    text_token_count = max(0, max_tokens - sequence_ids.count(None))
    remaining_counts = _split_length(text_token_count, sequence_ids.count(0), sequence_ids.count(1))
    keep_mask = []
    for sequence_id in sequence_ids:
        keep_mask.append(sequence_id is None or remaining_counts[sequence_id] > 0)
        if sequence_id is not None:
            remaining_counts[sequence_id] -= 1
    return list(compress(encoding.ids, keep_mask)), list(compress(encoding.type_ids, keep_mask))


def _split_length(total_length: int, first_length: int, second_length: int) -> list[int]:
    """The shorter text keeps at most half of `total_length`, and the longer one gets the rest."""
    shorter_length = min(first_length, second_length, total_length // 2)
    lengths = [shorter_length, total_length - shorter_length]
    return lengths[::-1] if first_length > second_length else lengths
