"""What the thinker is given when a conversation is odd or long, and what is taken for a loop or for noise."""

import pytest
from chat_server import call
from harness import COMMIT, load, read, run, send

import antiphon
from antiphon.model_defs.base.notes import AddItem
from antiphon.model_defs.cascade.turn_taking import is_noise
from antiphon.model_defs.hearing.transcripts import Transcript, _said_once
from antiphon.model_defs.text.chat_format import ChatFormat


@pytest.fixture(scope="module")
def remote(running_llm):
    with load("cascade", {"ear": "tiny", "voice": "tiny", "thinker": running_llm.url}, context_tokens=100) as runtime:
        yield runtime


def answer(runtime, *script, **settings):
    with runtime._backend.open(audio=False, **settings) as session:
        for piece in script:
            session._put_note(piece) if isinstance(piece, AddItem) else send(session, [piece])
        return read(session, antiphon.ResponseEnd)


def tool_use(call_id, result):
    return AddItem("c", "call", "{}", None, call_id, "clock"), AddItem("r", "tool", result, None, call_id)


def test_a_new_call_does_not_take_the_id_of_a_replayed_one(remote, llm):
    llm.reply = lambda _: call("clock")
    result = answer(remote, *tool_use("call_0", "old"), "Again", COMMIT, tools=[{"name": "clock"}])
    assert result.of(antiphon.ToolCall)[0].id == "call_1"


def test_long_results_push_out_neither_a_system_item_nor_their_question_and_are_bounded(remote, llm):
    results = [item for number in "12" for item in tool_use(number, "x" * 5000)]
    answer(remote, AddItem("s", "system", "Speak French."), AddItem("u", "user", "When?"), *results, COMMIT)
    assert "Speak French." in llm.requests[0]["messages"][0]["content"]
    assert [role for role, _ in llm.chat] == ["user", "assistant", "tool", "assistant", "tool"]
    assert sum(len(text) for _, text in llm.chat) <= 4 * 100


def test_json_is_an_answer_where_there_are_no_tools(remote, llm):
    llm.reply = lambda _: '{"name": "Ada", "party": 4}'
    assert run(remote, "As JSON, please.", audio=False).text == '{"name": "Ada", "party": 4}'


def test_a_long_system_item_lengthens_the_window():
    with load("cascade") as runtime:
        result = answer(runtime, AddItem("s", "system", "x" * 300), "Hi", COMMIT, instructions="", max_seconds=1)
    assert result.events[-1].report.input_tokens > 300


def test_a_turn_of_many_messages_fails_after_few_prompts(monkeypatch):
    with load("cascade") as runtime:
        prompts, encode = [], ChatFormat.encode
        monkeypatch.setattr(ChatFormat, "encode", lambda *given: prompts.append(1) or encode(*given))
        result = answer(runtime, "Hi", *[AddItem("a", "assistant", "a")] * 100, *tool_use("1", "noon"), COMMIT)
    assert isinstance(result.events[-1].error, antiphon.ContextFull)
    assert len(prompts) < 15


@pytest.mark.parametrize("text", ["Apartment A.", "Sixty-six.", "To be or not to be.", "No, no, no, I said Tuesday."])
def test_words_that_only_seem_to_repeat_are_kept(text):
    assert _said_once(text) == text


def test_a_loop_is_cut_to_its_first_copy_and_a_word_said_thrice_is_no_loop():
    assert _said_once("Is it far? Is it far? Is it f", looping=True) == "Is it far?"
    assert _said_once("Wait, wait, wait,", looping=True) == "Wait, wait, wait,"


@pytest.mark.parametrize(("text", "noise"), [("Mmm", True), ("Oh", True), ("M.", False), ("E.", False)])
def test_a_hum_is_noise_and_a_letter_is_not(text, noise):
    assert is_noise(Transcript(text)) == noise
