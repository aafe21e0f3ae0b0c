"""Client secrets, and the parts of a WebRTC call that need no network."""

import secrets
import time

import pytest
from calling import dial
from openai import OpenAI
from openai.types.realtime import ClientSecretCreateResponse
from serving import tiny
from websockets.exceptions import InvalidStatus

from antiphon.server.errors import Unauthorised
from antiphon.server.transport.client_secrets import mint, session_of

KEY = "the-real-key"
ROUTE = "/v1/realtime/client_secrets"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server():
    with tiny("cascade", "--api-key", KEY, "--workers=2", "--allow-origin=https://friend.example") as server:
        yield server


def create(server, key=KEY, **body):
    return server.http.post(ROUTE, json=body, headers=bearer(key))


def test_a_secret_opens_calls_with_its_settings_until_it_expires_and_they_outlive_it(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        secret = client.realtime.client_secrets.create(
            session={"type": "realtime", "instructions": "Be brief."},
            expires_after={"anchor": "created_at", "seconds": 10},
        )
    assert secret.value.startswith("ek_")
    assert secret.session.instructions == "Be brief."
    as_a_page = {"subprotocols": ["realtime", f"openai-insecure-api-key.{secret.value}"]}
    with dial(server, **as_a_page) as one, dial(server, additional_headers=bearer(secret.value)) as other:
        assert [each.next()["session"]["instructions"] for each in (one, other)] == ["Be brief."] * 2
        time.sleep(max(0, secret.expires_at - time.time()))
        with pytest.raises(InvalidStatus, match="401") as refusal, dial(server, **as_a_page):
            pass
        assert b"has expired" in refusal.value.response.body
        assert one.ask("Hello.").audio


def test_a_secret_cannot_mint_another_or_use_any_other_route(server):
    secret = ClientSecretCreateResponse.model_validate(create(server).json(), strict=True)
    assert secret.expires_at == pytest.approx(time.time() + 600, abs=60)
    for path in (ROUTE, "/v1/audio/speech", "/v1/audio/transcriptions", "/v1/realtime/calls/any/hangup"):
        assert server.http.post(path, json={}, headers=bearer(secret.value)).status_code == 401
    for path in ("/v1/realtime?call_id=any", "/v1/live/sessions", "/v1/audio/speech/stream"):
        with pytest.raises(InvalidStatus, match="401"), dial(server, path, additional_headers=bearer(secret.value)):
            pass


def test_a_secret_for_transcription_opens_only_that(server):
    secret = ClientSecretCreateResponse.model_validate(create(server, session={"type": "transcription"}).json())
    with dial(server, additional_headers=bearer(secret.value)) as caller:
        assert caller.next()["session"]["type"] == secret.session.type == "transcription"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"expires_after": {"seconds": 9}}, "expires_after.seconds"),
        ({"expires_after": {"seconds": 7201}}, "expires_after.seconds"),
        ({"session": {"audio": {"output": {"voice": "nobody"}}}}, "the voices of this server"),
        ({"session": {"instructions": secrets.token_hex(8000)}}, "the limit is 7,000"),
    ],
)
def test_a_bad_request_names_its_cause(server, body, cause):
    assert cause in create(server, **body).json()["error"]["message"]


def test_a_changed_secret_and_another_servers_are_no_secret():
    secret = mint(b"ours", {"a": 1}, 2**40)
    assert session_of(b"ours", secret) == {"a": 1}
    changed = [secret[:n] + chr(ord(secret[n]) ^ 1) + secret[n + 1 :] for n in range(len(secret))]
    for other in (*changed, secret[:-1], secret[3:], "ek_", "ek_é.é", mint(b"theirs", {}, 2**40)):
        assert session_of(b"ours", other) is None
    with pytest.raises(Unauthorised, match="expired"):
        session_of(b"ours", mint(b"ours", {}, 1))


@pytest.mark.parametrize("offer", ["", "nonsense", "v=0\r\nm=audio\r\n", "m=audio 9 RTP/AVP 0\r\n" * 5])
def test_an_offer_that_cannot_be_used_is_refused_and_holds_no_place(server, offer):
    headers = bearer(KEY) | {"Content-Type": "application/sdp", "Origin": "https://friend.example"}
    answer = server.http.post("/v1/realtime/calls", content=offer, headers=headers)
    assert (answer.status_code, answer.headers["access-control-expose-headers"]) == (400, "Location")
    assert "offer" in answer.json()["error"]["message"]
    server.wait_until_empty()


@pytest.mark.parametrize("call_id", ["any", f"rtc_00000{'0' * 20}", f"rtc_00001{'0' * 20}"])
def test_a_call_that_no_worker_holds_is_not_found(server, call_id):
    assert server.http.post(f"/v1/realtime/calls/{call_id}/hangup", headers=bearer(KEY)).status_code == 404
    with dial(server, f"/v1/realtime?call_id={call_id}", additional_headers=bearer(KEY)) as caller:
        assert caller.error()["code"] == "not_found"
