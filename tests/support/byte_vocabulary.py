"""A vocabulary for tiny models, in which a token below 256 is that byte."""

from tiny_models import TINY_LLAMA
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from shoal_proto.shard_pb2 import Vocabulary

END = 256


def byte_vocabulary():
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return Vocabulary(tokenizer=tokenizer.to_str(), size=TINY_LLAMA["vocab_size"], end_tokens=[END])


def text_of(output):
    return bytes(token.id for token in output.tokens if token.id != END)
