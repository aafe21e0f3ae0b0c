"""A thinker that is a chat server: a scripted one, and llama.cpp's."""

import logging
import socket

import pytest
from chat_server import DROP, HANG, TOOL_TEMPLATE, call
from harness import COMMIT, load, read, resources, run, send, silence, sound, wait_for
from real import SMALLEST

import antiphon
from antiphon.model_defs.base.notes import AddItem
from antiphon.profiling.peers.llama_cpp import llama_server

CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"enum": ["UTC", "CET"]}}}}
KEY = "sk-secret"


def agent(url, **options):
    return load("cascade", {"ear": "tiny", "voice": "tiny", "thinker": url}, options=options)


@pytest.fixture(scope="module")
def runtime(running_llm):
    with agent(running_llm.url, thinker_model="big", thinker_key=KEY, thinker_extra={"top_p": None, "n": 1}) as runtime:
        yield runtime


def test_a_request_has_the_model_the_key_and_the_history_and_no_thinker_is_loaded(runtime, llm):
    result = run(runtime, "One", COMMIT, "Two", instructions="Be brief.")
    request = llm.requests[-1]
    assert (request["path"], request["model"], request["key"]) == ("/v1/chat/completions", "big", f"Bearer {KEY}")
    assert (request["messages"][0]["content"], request["n"], "top_p" in request) == ("Be brief.", 1, False)
    assert llm.chat == [("user", "One"), ("assistant", "Very well."), ("user", "Two")]
    report = result.of(antiphon.ResponseEnd)[-1].report
    assert (report.input_tokens, report.output_tokens, len(result.audio) > 0) == (11, 7, True)
    assert not [stage for stage in runtime._backend.model.stages if "thinker" in stage.name]


def test_a_tool_is_called_and_its_result_answered(runtime, llm):
    llm.reply = lambda body: (
        "Noon." if body["messages"][-1]["role"] == "tool" else ["Wait.", *call("clock", zone="UTC")]
    )
    with runtime.open(text="The time?", tools=[CLOCK]) as session:
        session.commit()
        first = read(session, antiphon.ResponseEnd)
        (made,) = first.of(antiphon.ToolCall)
        session.reply(made.id, {"time": "12:00"})
        assert (first.text, read(session, antiphon.ResponseEnd).text) == ("Wait.", "Noon.")
    assert (made.name, made.arguments) == ("clock", {"zone": "UTC"})
    *_, asked, answered = llm.requests[-1]["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "clock", "arguments": '{"zone": "UTC"}'}
    assert answered == {"role": "tool", "content": '{"time": "12:00"}', "tool_call_id": asked["tool_calls"][0]["id"]}
    assert llm.requests[-1]["tools"] == [{"type": "function", "function": CLOCK}]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
@pytest.mark.parametrize(
    "text", ["<think>Plan. Be brief.</think>\nIt is 1 < 2.", 'It is 1 < 2.<tool_call>{"name": "clock"}</tool_call>']
)
def test_no_thought_or_call_is_spoken_however_it_is_cut(runtime, llm, text, size):
    llm.reply = lambda _: [{"reasoning_content": "Hm."}, *(text[at : at + size] for at in range(0, len(text), size))]
    assert run(runtime, "Hi").text == "It is 1 < 2."


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((401, f"wrong key {KEY}".encode()), r"answered 401: wrong key [key]"),
        ((500, [DROP]), "answered 500"),
        (["Half a", DROP], "in mid-reply"),
        ([b"<html>", DROP], "sent no stream"),
        ([b"data: {oops\n\n"], "JSONDecodeError"),
        ([b"data: [1]\n\n"], "cannot be used"),
        ([b'data: {"error": {"message": "overloaded"}}\n\n'], "overloaded"),
        ([{"content": 5}], "cannot be used"),
        (call("launch"), "no tool that it may call"),
        (call("clock", zone="UTC")[:1], "no JSON object"),
    ],
)
def test_a_fault_fails_that_response_alone_with_its_cause(runtime, llm, caplog, reply, cause):
    llm.reply = lambda body: reply if len(llm.requests) == 1 else "Fine."
    with caplog.at_level(logging.INFO, "antiphon"):
        result = run(runtime, "One", COMMIT, "Two", tools=[CLOCK])
    assert (result.ends, result.text.endswith("Fine.")) == (["error", "complete"], True)
    assert cause in str(result.of(antiphon.ResponseEnd)[0].error)
    assert KEY not in caplog.text


def test_a_server_that_ignores_a_required_call_has_failed(runtime, llm):
    (end,) = run(runtime, "Hi", tools=[CLOCK], tool_choice="required").of(antiphon.ResponseEnd)
    assert "called no tool" in str(end.error)


def test_a_silent_server_times_out_and_a_missing_one_is_not_named(llm):
    llm.reply = lambda _: [HANG]
    with agent(llm.url, thinker_timeout=0.2) as runtime:
        assert "sent nothing for 0.2 s" in str(run(runtime, "Hi").of(antiphon.ResponseEnd)[0].error)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with agent(f"http://127.0.0.1:{closed.getsockname()[1]}/v1") as runtime:
            error = str(run(runtime, "Hi").of(antiphon.ResponseEnd)[0].error)
    assert "ConnectError" in error
    assert "127.0.0.1" not in error


@pytest.mark.parametrize("how", ["barge-in", "cancel", "close"])
def test_a_response_that_is_stopped_aborts_its_request_and_holds_up_no_other(runtime, llm, how):
    llm.reply = lambda body: ["Let me think about that. Now", HANG] if len(llm.requests) == 1 else "Quick."
    before = resources(runtime)
    with runtime.open(text="Slow", live=True) as session:
        read(session, antiphon.Audio)
        assert run(runtime, "Another caller").text == "Quick."
        send(session, [sound(0.3), silence(0.1)]) if how == "barge-in" else getattr(session, how)()
        wait_for(lambda: llm.abandoned == 1)
    wait_for(lambda: resources(runtime) == before)


def test_only_the_operator_names_the_server(runtime):
    for setting in ("thinker", "thinker_key", "weights"):
        with pytest.raises(antiphon.Unsupported, match=setting):
            runtime.open(**{setting: "http://127.0.0.1:1"})
    with pytest.raises(antiphon.Unsupported, match="is for a thinker that is a chat server"):
        load("cascade", options={"thinker_model": "big"})


def test_the_oldest_turns_are_left_out_of_a_long_call(llm):
    with load("cascade", {"ear": "tiny", "voice": "tiny", "thinker": llm.url}, context_tokens=64) as runtime:
        run(runtime, *(piece for number in range(30) for piece in (f"Turn {number}", COMMIT)), audio=False)
    assert max(sum(len(m["content"]) for m in request["messages"][1:]) for request in llm.requests) <= 4 * 64
    assert (llm.chat[0][0], llm.chat[-1]) == ("user", ("user", "Turn 29"))


@pytest.mark.full
def test_llama_cpp_answers_and_calls_a_tool(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", TOOL_TEMPLATE)  # SmolLM2's own has no tools
    with llama_server(SMALLEST["thinker"], threads=1) as server, agent(f"{server.url}/v1") as runtime:
        answer = run(runtime, "What is the capital of France?", temperature=0)
        with runtime.open(temperature=0, tools=[CLOCK], tool_choice="required") as session:
            for call_id in "12":  # examples, as the server lets so small a model talk on before a required call
                session._put_note(AddItem("k", "user", "The time?"))
                session._put_note(AddItem("k", "call", '{"zone": "UTC"}', None, call_id, "clock"))
                session._put_note(AddItem("k", "tool", "noon", None, call_id))
                session._put_note(AddItem("k", "assistant", "It is noon."))
            send(session, ["The time?", None])
            (made,) = read(session).of(antiphon.ToolCall)
    assert "Paris" in answer.text
    assert answer.of(antiphon.ResponseEnd)[0].report.input_tokens > 20
    assert (made.name, made.arguments) == ("clock", {"zone": "UTC"})
