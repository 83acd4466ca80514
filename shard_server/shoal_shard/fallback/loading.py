"""Opens, checks and loads a model that generates."""

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from shoal_proto.pictures import Processor
from shoal_shard.fallback.attention import OURS, torch_threads
from shoal_shard.fallback.check import Trial, refuse_by_name
from shoal_shard.fallback.model import TransformersModel
from shoal_shard.fallback.modules import load_modules
from shoal_shard.fallback.stored import StoredModules, explained
from shoal_shard.fallback.vision import Vision
from shoal_shard.place import Place
from shoal_shard.slots import Capacity
from shoal_shard.stored import ModelFiles


class GeneratingModules(StoredModules):
    def __init__(self, files: ModelFiles) -> None:
        loaders = [AutoModelForCausalLM, AutoModelForImageTextToText]
        super().__init__(files, loaders[::-1] if files.description.takes_images else loaders)
        refuse_by_name(self)

    def load(self, place: Place, capacity: Capacity) -> TransformersModel:
        files, kind, num_threads = self.files, self.files.description.model_type, place.launch.threads_per_shard
        processor = None
        if files.description.takes_images:
            processor = Processor(files.folder, files.settings.trust_remote_code)
        with explained(f"transformers cannot run this {kind} model"), torch_threads(num_threads):
            trial = Trial.make(files, processor)
            # First, so that what it reads is gone before the served weights come. The first start settles it.
            expected = trial.own_logits(self) if place.group.rank == 0 and not place.launch.is_recovery else None

        with explained(f"This {kind} model does not run over shoal's attention and linears"):
            modules = load_modules(self, place, OURS)
            vision = Vision(modules.model, processor, modules.exchange, num_threads) if processor else None
            model = TransformersModel(modules, place.dtype, place.cache_dtype, vision)
            trial.run(model, expected, files.settings.activation_dtype == "fp8")
        return model
