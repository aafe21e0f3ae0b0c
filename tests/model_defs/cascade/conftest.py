import pytest
from chat_server import chat_server


@pytest.fixture(scope="module")
def running_llm():
    with chat_server() as server:
        yield server


@pytest.fixture
def llm(running_llm):
    running_llm.reset()
    return running_llm
