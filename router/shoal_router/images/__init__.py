"""A chat's images: from their URLs to the tokens that stand for them, and the files that the shards encode."""

from shoal_router.images.loading import Images, LoadedImage

__all__ = ["Images", "LoadedImage"]
