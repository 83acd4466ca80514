"""Embedding, reranking and classifying, for HTTP and gRPC alike."""

from shoal_router.pooling.tasks import Classification, Classifications, Embeddings, Pooling, Ranked, Ranking
from shoal_router.pooling.texts import Text, Truncation

__all__ = ["Classification", "Classifications", "Embeddings", "Pooling", "Ranked", "Ranking", "Text", "Truncation"]
