import json
from pathlib import Path

import msgspec
import pytest

from replay.settings import Role
from replay.trace.metadata import RunMetadata, stored_settings
from replay.trace.read import TraceFile

RELEASED = TraceFile(Path(__file__).parent / "format-1" / "result.parquet").metadata


def test_a_released_result_is_written_again_as_it_was():
    read = RunMetadata.read(RELEASED)
    written = [stored_settings(read.settings), msgspec.to_builtins(read.server), msgspec.to_builtins(read.client)]
    assert json.dumps(written) == json.dumps([RELEASED[key] for key in ("settings", "server", "client")])


@pytest.mark.parametrize("junk", [None, 7, "text", [[1]], {"load": 3, "salt": 4, "busy": "x", "running": [1]}])
def test_a_mangled_part_is_unknown_and_the_rest_is_kept(junk):
    read = RunMetadata.read(RELEASED | dict.fromkeys(["settings", "client", "server_metrics"], junk))
    assert (read.settings.salt, read.client.busy, read.gauges.running) == (None, None, [])
    assert read.server.engine == "generic"
    assert not read.differences(RunMetadata.read(RELEASED), Role.LOAD)


def test_work_differs_by_what_was_really_sent():
    def run(engine, **sent):
        return RunMetadata.read(RELEASED | {"server": {"engine": engine, "sent": sent}})

    forced = run("generic", chat={"ignore_eos": True, "stream": True})
    assert forced.work_differences(run("generic", chat={"stream": True})) == {
        "ignore_eos": "ignore_eos (true and null)"
    }
    assert list(forced.work_differences(run("vllm", messages={"stream": True}))) == ["engine", "endpoint"]
    assert not forced.work_differences(RunMetadata.read(RELEASED))


def test_settings_differ_by_role_and_one_that_is_refused_today_is_still_read():
    changed = {"extra_body": {"stream": False}, "model": "other", "load": {"rate": "inf", "speed": 1}}
    old, new = RunMetadata.read(RELEASED), RunMetadata.read({"settings": RELEASED["settings"] | changed})
    assert (new.settings.extra_body, new.settings.load.rate) == ({"stream": False}, float("inf"))
    assert list(old.differences(new, Role.WORK)) == ["extra_body"]
    assert old.differences(new, Role.LOAD) == {"rate": 'rate (null and "inf")'}
