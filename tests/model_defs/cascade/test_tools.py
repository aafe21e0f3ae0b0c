"""Tool calls and prompts of the local thinker."""

import json

import jsonschema
import pytest
import transformers
from chat_server import TOOL_TEMPLATE
from harness import COMMIT, load, read, run, run_together, send, sound
from real import SMALLEST

import antiphon
from antiphon.model_defs.base.notes import AddItem
from antiphon.model_defs.cascade.model import PARTS
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.text.chat_format import Call, ChatFormat, Message
from antiphon.model_defs.text.tokenizer import load_tokenizer

BOOK = {
    "name": "book_table",
    "description": "Books a table.",
    "parameters": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "people": {"type": "integer", "minimum": 1, "maximum": 12},
            "day": {"enum": ["Monday", "Friday", "Saturday"]},
        },
        "required": ["name", "people", "day"],
    },
}
LAMP = {"name": "lamp", "parameters": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}}
QUESTIONS = ["No, wait.", "What time do you close?", "Do you have fish?", "Can I pay by card?", "Thank you."]
HOURS = {"name": "hours"}
TALK = [
    Message("system", "Be brief."),
    Message("user", "Light, please."),
    Message("assistant", "", (Call("call_0", "lamp", '{"on": true}'),)),
    Message("tool", "done", call_id="call_0"),
]
# Mistral's way to write calls.
LISTED = """[TOOLS]{{ tools | tojson }}{% for m in messages %}\
{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}\
{% if c.id | length != 9 %}{{ raise_exception("an id has nine characters") }}{% endif %}\
{{ c.function | tojson }}{% endfor %}]{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"""


def thinker(source, **limits):
    return load("cascade", {"ear": "tiny", "voice": "tiny", "thinker": source}, None, **limits)


@pytest.fixture(scope="module")
def tiny():
    with load("cascade", reply_tokens=64) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def small():
    with thinker(SMALLEST["thinker"]) as runtime:
        yield runtime


def assert_calls_parse(runtime, count):
    days, names = ["Monday", "Friday", "Saturday"], ["Ada", "Bo Li", "O'Neil", "José", "Sam"]
    asks = [f"A table for {2 + n % 5} on {days[n % 3]}, for {names[n % 5]}." for n in range(count - 2)]
    settings = {"tools": [BOOK, HOURS], "tool_choice": "required"}
    callers = [([ask], settings | {"seed": seed}) for seed, ask in enumerate([*asks, "Hello!", "When do you open?"])]
    for first in range(0, count, 4):
        for result in run_together(runtime, callers[first : first + 4]):
            (call,) = result.of(antiphon.ToolCall)
            jsonschema.validate(call.arguments, {"book_table": BOOK["parameters"], "hours": {"const": {}}}[call.name])
            assert (result.text, len(result.audio), result.ends) == ("", 0, ["complete"])


def test_a_required_call_fits_its_schema(small):
    assert_calls_parse(small, 4)


@pytest.mark.full
def test_twenty_of_twenty_required_calls_parse_with_the_default_thinker():
    with thinker(PARTS["thinker"]) as runtime:
        assert_calls_parse(runtime, 20)


def test_even_noise_keeps_to_the_named_tool_alone_or_in_a_batch(tiny):
    settings = {"tools": [HOURS, LAMP], "tool_choice": {"name": "lamp"}, "temperature": 2, "instructions": ""}
    callers = [(["Go"], settings | {"seed": seed}) for seed in range(6)]
    together = [result.of(antiphon.ToolCall)[0] for result in run_together(tiny, callers)]
    assert {(call.name, json.dumps(call.arguments)) for call in together} <= {
        ("lamp", '{"on": true}'),
        ("lamp", '{"on": false}'),
    }
    assert together == [run(tiny, *script, **each).of(antiphon.ToolCall)[0] for script, each in callers]


def test_a_call_that_the_thinker_begins_is_held_to_its_schema_and_is_not_spoken(small):
    with small.open(seed=0, temperature=0, tools=[LAMP]) as session:
        for message in 4 * [*TALK[1:], Message("assistant", "It is on.")]:
            notes = [AddItem("k", "call", c.arguments, None, c.id, c.name) for c in message.calls]
            for note in notes or [AddItem("k", message.role, message.content, None, message.call_id)]:
                session._put_note(note)
        session.send("Light, please.")
        session.commit()
        result = read(session, antiphon.ResponseEnd)
        assert result.text == ""
        (call,) = result.of(antiphon.ToolCall)
        session.reply(call.id, "done")
        after = read(session, antiphon.ResponseEnd)
    assert (call.name, call.arguments) == ("lamp", {"on": True})
    assert "on" in after.text
    assert after.events[-1].report.cached_tokens > result.events[-1].report.input_tokens


def test_a_call_that_is_cut_off_by_the_cap_is_dropped():
    with load("cascade", reply_tokens=30) as runtime:
        result = run(runtime, "Go", tools=[LAMP], tool_choice="required", instructions="")
    assert (result.ends, result.of(antiphon.ToolCall), result.text) == (["capped"], [], "")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": [LAMP, LAMP]}, "two named 'lamp'"),
        ({"tools": [{"name": "f", "parameters": 3}]}, "must be a JSON schema"),
        ({"tools": [{"name": "f", "parameters": {"properties": {"a": {"$ref": "#/none"}}}}]}, "tool 'f'"),
        ({"tools": [LAMP], "tool_choice": {"name": "other"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_tools_that_cannot_be_used_are_refused(small, settings, cause):
    with pytest.raises(antiphon.InvalidInput, match=cause):
        small.open(**settings)


@pytest.mark.parametrize(
    ("template", "before_name"), [(TOOL_TEMPLATE, '<tool_call>\n{"name": "'), (LISTED, '[TOOL_CALLS] [{"name": "')]
)
def test_a_checkpoints_own_tool_template_is_used_as_transformers_uses_it(template, before_name):
    chat = ChatFormat(load_tokenizer(Checkpoint(SMALLEST["thinker"])), template)
    messages = [message.as_json() for message in TALK]
    messages[2]["tool_calls"] = [{"id": "call00000", "function": {"name": "lamp", "arguments": {"on": True}}}]
    expected = transformers.AutoTokenizer.from_pretrained(SMALLEST["thinker"]).apply_chat_template(
        messages, [{"type": "function", "function": LAMP}], chat_template=template, add_generation_prompt=True
    )
    assert chat.encode(TALK, [LAMP]) == expected["input_ids"]
    assert chat.calls == (before_name, '", "arguments": ')


def test_a_turn_whose_answer_was_cancelled_is_not_answered_again(small):
    answers = []
    for seed in range(5):
        with small.open(seed=seed) as session:
            session.send("Tell me a long story about a dragon.")
            session.commit()
            session.cancel()
            read(session, antiphon.ResponseEnd)
            session.send("What is the capital of Japan?")
            session.commit()
            answers.append(read(session, antiphon.Text).text + read(session, antiphon.Text).text)
            answers[-1] += read(session, antiphon.ResponseEnd).text
    assert all("Tokyo" in answer and "dragon" not in answer for answer in answers), answers


def test_a_report_has_each_step_in_order(tiny):
    (end,) = run(tiny, sound(1)).of(antiphon.ResponseEnd)
    report = end.report
    assert 0 <= report.transcript <= report.first_token <= report.first_audio
    assert report.input_tokens > report.cached_tokens > 0 < report.output_tokens


def test_speed_shortens_the_same_words(tiny):
    usual, fast = (run(tiny, "Hello", speed=speed) for speed in (1, 2))
    assert usual.text == fast.text
    assert len(fast.audio) < 0.8 * len(usual.audio)


def test_a_reply_that_was_cut_short_is_not_imitated(small):
    with small._backend.open(seed=0, audio=False) as session:
        for role, text in [("user", "My soup is cold."), ("assistant", "I'll get the manager")]:
            session._put_note(AddItem("k", role, text))
        send(session, [piece for ask in QUESTIONS for piece in (ask, COMMIT)])
        answers = [read(session, antiphon.ResponseEnd).text for _ in QUESTIONS]
    assert not [answer for answer in answers if "manager" in answer], answers
