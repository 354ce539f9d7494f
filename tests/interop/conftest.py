import pytest

from framework import dispatch


@pytest.fixture
def launches(monkeypatch):
    """Each forward call's arguments and outputs by name, as its kernel saw them."""
    seen, run = [], dispatch.run

    def watched(op, plan, values, seed_offset=None):
        run(op, plan, values, seed_offset)
        seen.append(dict(zip(op.names, values, strict=True)) | {"plan": plan})

    monkeypatch.setattr(dispatch, "run", watched)
    monkeypatch.setattr("framework.replay.attempt", lambda *_: None)  # which would skip `run`
    return seen
