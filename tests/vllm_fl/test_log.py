import threading

from vllm_fl import _log


def test_only_a_slow_step_says_what_it_is_doing(monkeypatch):
    lines, logged = [], threading.Event()
    monkeypatch.setattr(_log, "info_once", lambda line: (lines.append(line), logged.set()))
    with _log.announced_if_slow("hurrying"):
        pass
    monkeypatch.setattr(_log, "SLOW_SECONDS", 0.01)
    with _log.announced_if_slow("waiting"):
        assert logged.wait(30)
    assert lines == ["still waiting"]
