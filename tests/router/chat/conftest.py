from functools import cache

import pytest
from chat_models import FAMILIES, ChatModel


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @cache
    def model_of(family, **settings):
        return ChatModel(tmp_path_factory.mktemp("model"), FAMILIES[family], **settings)

    return model_of


@pytest.fixture(params=FAMILIES)
def model(request, model_of):
    return model_of(request.param)


@pytest.fixture(params=[name for name in FAMILIES if name != "plain"])
def calling_model(request, model_of):
    return model_of(request.param)
