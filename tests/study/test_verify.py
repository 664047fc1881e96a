"""`replay verify` against a made-up model in which faults are planted."""

import stat
from xml.etree import ElementTree

import pytest

from replay.sim.child import simulated_server
from tests.study.model import Model, crossed, cut, looped, one_in_ten, printed, when
from tests.support import cli

pytestmark = pytest.mark.slow


@pytest.fixture
def verify(trace_of, tmp_path):
    trace = trace_of(80, output_tokens=10)

    def verify(*servers, flags=(), expect=0, as_json=True):
        urls = [part for server in servers for part in ("--url", getattr(server, "url", server))]
        output = ["-o", tmp_path / "verified", *["--json"] * as_json]
        done = cli("verify", trace, *urls, *output, "--seed", 1, *flags, expect=expect)
        return printed(done) if as_json and expect != 2 else done

    verify.trace, verify.folder = trace, tmp_path / "verified"
    return verify


def test_a_healthy_server_is_sound_though_its_replies_change_under_load(serve, verify):
    server = serve(Model())
    found = verify(server)
    assert (found["verdict"], found["leaks"], found["damaged"]) == ("sound", [], {})
    assert found["divergence"]["identical"] < found["divergence"]["pairs"]
    assert found["canaries"]["usable"] == 12 and found["canaries"]["missing"] == 0
    assert found["not_checked"] == ["no_pressure"]  # this cache never forgets
    assert server.most_in_flight <= 8
    assert not any(request.body.get("ignore_eos") or request.body["temperature"] for request in server.requests)


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize(("fault", "damage"), [(crossed, None), (cut, "cut"), (looped, "loop")])
def test_damage_to_one_reply_in_ten_is_found(serve, verify, fault, damage, logprobs):
    if fault is crossed and not logprobs:  # only the canaries can show it then, so it must meet some for certain
        planted = when(lambda number, **_: number % 3 == 1, fault)
    else:
        planted = one_in_ten(fault)
    found = verify(serve(Model(planted, logprobs=logprobs)), expect=1)
    assert found["verdict"] == "corrupt" and (damage is None or found["damaged"][damage] >= 2)
    assert found["pairs"][0]["damage"]


def test_another_conversations_code_proves_a_leak(serve, verify):
    def leak_once(model, reply, situation):
        others = [each for each in model.replies if each[0][0] == "Your" and each != reply]
        if situation["number"] == 30:
            model.leaked = others[0][3][0].strip()
            return others[0]

    model = Model(leak_once)
    found = verify(serve(model), expect=1)
    assert [leak["code"] for leak in found["leaks"]] == [model.leaked]
    assert "another conversation's code" in found["conclusion"]


def test_trouble_on_cache_hits_is_called_so(serve, verify):
    found = verify(serve(Model(when(lambda warm, **_: warm, cut))), expect=1)
    assert found["where"]["on_cache_hits"] and not found["where"]["under_load"]


@pytest.mark.timed
def test_trouble_above_so_many_users_is_narrowed_down(serve, verify):
    found = verify(serve(Model(when(lambda users, **_: users > 4, looped), pause_s=0.01)), expect=1)
    where = found["where"]
    assert where["under_load"] and not where["on_cache_hits"]
    assert (where["clean_up_to_users"], where["damaged_from_users"]) == (4, 5)


def test_trouble_on_one_replica_names_it(serve, verify):
    healthy, broken = serve(Model()), serve(Model(one_in_ten(looped)))
    assert verify(healthy, broken, expect=1)["where"]["replica"] == f"{broken.url}/v1"


def test_a_server_that_always_repeats_one_token_is_not_sound_for_agreeing_with_itself(serve, verify):
    found = verify(serve(Model(looped)), expect=1)
    assert found["verdict"] == "corrupt" and found["always_broken"]
    assert found["pairs"][0]["damage"] == "loop" and found["pairs"][0]["reply"]["text"]


@pytest.mark.parametrize(("shift", "verdict", "code"), [(0, "sound", 0), (0.25, "differs", 1)])
def test_a_changed_model_differs_from_its_reference(serve, verify, shift, verdict, code):
    found = verify(serve(Model(shift=shift)), flags=["--reference", serve(Model()).url], expect=code)
    assert found["verdict"] == verdict and found["reference"]["verdict"] == "sound"


def test_without_logprobs_the_canaries_still_count_and_the_rest_is_said(serve, verify):
    found = verify(serve(Model(refuses_logprobs=True)))
    assert found["verdict"] == "sound" and "no_logprobs" in found["not_checked"]


def test_checks_that_could_not_have_failed_give_no_sound(verify):
    with simulated_server(step_ms=0, decode_ms=0, prefill_ms=0) as url:
        found = verify(url, expect=3)
    assert found["verdict"] == "unclear" and {"no_logprobs", "no_codes"} <= set(found["not_checked"])


def test_text_is_shown_as_text_and_stays_out_of_what_gets_posted(serve, verify, tmp_path):
    marked = "<script>[red]\x1b[2J private"
    model = Model(one_in_ten(lambda model, reply, situation: [(marked, {marked: 0.0})] * 24))
    verify.trace.chmod(0o600)
    files = ["--html", tmp_path / "page.html", "--junit", tmp_path / "junit.xml"]
    shown = verify(serve(model), flags=files, expect=1, as_json=False).stdout
    assert "<script>[red]" in shown and "\x1b[2J" not in shown
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;[red]" in page and "<script>[red]" not in page
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure") is not None
    assert "private" not in (tmp_path / "junit.xml").read_text()
    for path in [tmp_path / "page.html", *verify.folder.glob("*.parquet")]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    posted = verify(serve(model), flags=["--markdown", "--force"], expect=1, as_json=False).stdout
    assert "corrupt" in posted and "private" not in posted


def test_earlier_results_are_not_replaced_unasked(serve, verify):
    server = serve(Model())
    verify(server, flags=["--sample", 8, "--pressure", 0])
    sent = len(server.requests)
    assert "--force" in verify(server, expect=2).stderr and len(server.requests) == sent


def test_a_server_that_refuses_everything_is_an_error_and_no_verdict(serve, verify):
    async def refuse(exchange):
        await exchange.answer(400, {"error": {"message": "no"}})

    done = verify(serve(refuse), expect=1, as_json=False)
    assert "refused the requests" in done.stderr and not done.stdout


def test_a_server_whose_engine_dies_behind_its_front_end_is_an_error_and_no_verdict(serve, verify):
    async def answer_only_alone(exchange):
        if (verify.folder / "alone.parquet").exists():
            await exchange.answer(404, {"error": {"message": "model not found"}})
        else:
            await exchange.stream()

    done = verify(serve(answer_only_alone), expect=1, as_json=False)
    assert "It may have died" in done.stderr and not done.stdout
